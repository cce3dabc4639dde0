#!/bin/sh
# From a trained detector to a line of JSON, with its boxes, for each frame of a USB camera.
#
#     sh camera-detector.sh me@192.168.1.20 photo.jpg
#
# An ONNX export of Ultralytics states its classes and its preprocessing. For another MODEL, add them:
#
#     MODEL=detector.py:Blobs sh camera-detector.sh me@192.168.1.20 photo.jpg \
#         --shape 1,3,160,160 --mean 0 --std 1 --fit letterbox --classes red,green,blue
set -e
HOST=${1:?give the address of the board} PHOTO=${2:?give a photograph to check the model with}
shift 2
: "${MODEL:=yolov8n.onnx}"
: "${CAMERA:=ffmpeg -v error -f v4l2 -video_size 640x480 -i /dev/video0 -s 640x480 -pix_fmt rgb24 -f rawvideo -}"

edgepack deploy "$MODEL" --task detect --board auto --host "$HOST" --input "$PHOTO" --replace "$@" >&2
ssh "$HOST" "$CAMERA | .edgepack/run --frames rgb:640x480 --drop --min-score 0.4"
