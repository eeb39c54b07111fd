"""The forms that the passes hand on. Each prints as the text that `JAX_CUDNN_DUMP_DIR` keeps."""
