"""Read detection and segmentation data as labelling tools save them: YOLO's files, COCO's JSON and masks."""
