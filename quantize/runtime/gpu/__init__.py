"""Running graphs on a GPU, through onnxruntime's own providers."""
