"""Training a detector from a composed config into a run directory."""

from facetrain.core.exports import export_lazily

__getattr__ = export_lazily(
    __name__,
    {
        "HogSvm": "cascades.hog_svm",
        "MtcnnStages": "cascades.mtcnn",
        "ViolaJones": "cascades.viola_jones",
        "NetworkProcedure": "network.procedure",
        "Muon": "optim.muon",
        "RMSProp": "optim.optimizers",
        "LinearDecay": "optim.schedules",
        "StepDecay": "optim.schedules",
    },
)
