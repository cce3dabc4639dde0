"""Read the .tflite files of LiteRT, which was called TensorFlow Lite."""
