# Every tool and library that builds, tests and lints Mezzo. `make CUDA=0` leaves out the lines marked "cuda".
channels:
  - conda-forge
  - nodefaults
dependencies:
  - bazel=7.7.1
  - gxx_linux-64=13.4.0
  - sysroot_linux-64=2.28
  - patchelf=0.19.2
  - eigen=5.0.1
  - libprotobuf=6.33.5
  - gtest=1.17.0
  - gmock=1.17.0
  - cli11=2.7.2
  - fmt=12.2.0
  - nlohmann_json=3.12.0
  - libjpeg-turbo=3.2.0
  - libpng=1.6.59
  - zlib=1.3.2
  - buildifier=8.5.1
  - clang-22=22.1.0  # clang-tidy needs its built-in headers
  - clang-tools=22.1.0
  - ruff=0.16.9
  - mypy=2.3.0
  - cuda-version=13.0  # cuda
  - cuda-nvcc=13.0.88  # cuda
  - cuda-cudart-static=13.0.96  # cuda
  - libcublas-dev=13.1.0.3  # cuda
  - libcudnn-dev=9.20.0.48  # cuda
