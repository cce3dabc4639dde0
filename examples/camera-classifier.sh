#!/bin/sh
# From a trained classifier to a line of JSON for each frame of a Raspberry Pi's camera.
#
#     sh camera-classifier.sh me@192.168.1.20 photo.jpg
#
# MODEL is anything that edgepack opens and that knows its preprocessing; CAMERA prints frames on the board.
set -e
HOST=${1:?give the address of the board} PHOTO=${2:?give a photograph to check the model with}
shift 2
: "${MODEL:=timm:mobilenetv2_100.ra_in1k}"
: "${CAMERA:=rpicam-vid -t 0 -n --codec yuv420 --width 640 --height 480 --mode 1640:1232 --framerate 10 --flush -o -}"

edgepack deploy "$MODEL" --board auto --host "$HOST" --input "$PHOTO" --replace "$@" >&2
ssh "$HOST" "$CAMERA | .edgepack/run --frames yuv420:640x480 --colours bt601-full --drop --top 3"
