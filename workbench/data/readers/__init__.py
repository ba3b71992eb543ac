"""Readers of annotation formats.

To add a format, subclass `DatasetReader` (base.py) in a new module, register the class with
`@READERS.register_entry(name)`, and import the module in selection.py. gqa.py is a short example
with an open vocabulary, and psg.py is one with a fixed vocabulary.

boxes.py, captions.py, recipe.py and yolo.py read other inputs than datasets.
"""
