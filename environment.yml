# From the repository's root: conda env create -f environment.yml
# pip adds medcls, and whatever else pyproject.toml asks for.
name: medcls
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pytorch>=2.11
  - torchvision
  - scikit-learn
  - pandas
  - matplotlib-base
  - h5py
  - jupyterlab
  - pip
  - pip:
      - -e .[dev]
