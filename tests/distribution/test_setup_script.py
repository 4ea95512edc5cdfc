"""scripts/setup.sh, in a copy of the checkout, with a PATH of mock interpreters and installers."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.helpers import REPO

PYTHON_VERSION = (REPO / ".python-version").read_text().strip()
FAILING_COMMAND = "echo 'pyenv: command not found' >&2; exit 127"


def write_command(path, body):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{shutil.which('bash')}\n{body}\n")
    path.chmod(0o755)


def write_python(path):
    """An interpreter that runs `-c` for real, and logs `-m venv` and `-m pip` to calls.log without installing."""
    write_command(
        path,
        f"""[ "$1" = -c ] && {{ "{sys.executable}" "$@" >/dev/null && echo "$0"; exit; }}
echo "$2" >> "{Path.cwd()}/calls.log"
if [ "$2" = venv ]; then rm -rf "$4"; mkdir -p "$4/bin"; touch "$4/pyvenv.cfg"; cp "$0" "$4/bin/python"; fi""",
    )


def write_outdated_environment(directory):
    write_command(f"{directory}/bin/python", "exit 1")
    Path(directory, "pyvenv.cfg").touch()


def run_setup(**variables):
    environment = {"PATH": f"{Path.cwd()}/shims:{Path.cwd()}/bin", "HOME": f"{Path.cwd()}/home"} | variables
    script = "set -euo pipefail; source clone/scripts/setup.sh; command -v python"
    return subprocess.run([shutil.which("bash"), "-c", script], env=environment, capture_output=True, text=True)


def assert_installed_once(result):
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (0, [f"{Path.cwd()}/clone/.venv/bin/python"])
    assert Path("calls.log").read_text().split() == ["venv", "pip"]


def get_error_line(result):
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    return line


@pytest.fixture(autouse=True)
def clone(isolated_working_directory):
    shutil.copytree(REPO / "scripts", "clone/scripts")
    for name in (".python-version", "pyproject.toml"):
        shutil.copy(REPO / name, "clone")
    for name in ("python3", f"python{PYTHON_VERSION}"):
        write_command(f"shims/{name}", FAILING_COMMAND)
    Path("bin").mkdir()
    for name in ("cat", "cksum", "cp", "dirname", "ls", "mkdir", "rm", "touch"):
        Path("bin", name).symlink_to(shutil.which(name))


@pytest.mark.parametrize("path", [f"bin/python{PYTHON_VERSION}", f"home/.pyenv/versions/{PYTHON_VERSION}.2/bin/python"])
def test_setup_finds_python_behind_a_failing_shim_and_installs_once(path):
    write_python(path)
    assert_installed_once(run_setup())
    assert_installed_once(run_setup())


def test_setup_gets_python_with_uv():
    write_python("download")
    installed_path = Path("installed").absolute()
    write_command("bin/uv", f'[ "$2" = install ] && cp ../download "{installed_path}" || echo "{installed_path}"')
    assert_installed_once(run_setup())


def test_setup_gets_python_with_conda_when_uv_fails():
    write_python("download")
    write_command("bin/uv", "exit 2")
    write_command("bin/conda", 'mkdir -p "$5/bin" && cp ../download "$5/bin/python"')
    assert_installed_once(run_setup())


def test_setup_without_python_says_how_to_get_it_and_keeps_the_old_environment():
    write_outdated_environment("clone/.venv")
    assert f"uv python install {PYTHON_VERSION}" in get_error_line(run_setup(HOME=""))
    assert Path("clone/.venv/bin/python").exists()


def test_setup_rejects_a_python_of_another_version():
    write_python("bin/python")
    Path("clone/.python-version").write_text("3.99\n")
    assert "PYTHON=python is not Python 3.99" in get_error_line(run_setup(PYTHON="python"))


def test_setup_replaces_its_own_outdated_environment_but_no_other():
    write_python("bin/python")
    write_outdated_environment("other")
    assert "FACETRAIN_VENV" in get_error_line(run_setup(FACETRAIN_VENV=str(Path("other").absolute())))
    write_outdated_environment("clone/.venv")
    assert_installed_once(run_setup())
