# conda env create --file environment.yml
# Python and spaCy, with its English pipeline, come from conda-forge; the rest comes from
# pyproject.toml, at the tested versions.
name: sgg-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - spacy-model-en_core_web_sm=3.8
  - pip
  - pip:
      - --only-binary :all:
      - --constraint constraints.txt
      - --editable .[dev]
