"""Object detectors: Faster R-CNN and open-vocabulary detectors."""
