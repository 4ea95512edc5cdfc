"""Networks written as ONNX, ncnn and LiteRT files."""
