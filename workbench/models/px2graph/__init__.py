"""Pixels2Graphs (Newell and Deng 2017), which predicts objects and relations in one stage.

A stacked hourglass gives a feature map and two heatmaps on a square grid of cells. Each cell has a
few slots, and each slot predicts one object or one relation. An object has an associative embedding
(its tag), and a relation identifies its subject and object by predicting their tags.
"""
