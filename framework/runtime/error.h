#pragma once

#include <stdexcept>

namespace mezzo {

// The base of everything that Mezzo throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A bad argument, shape, config or file.
class InvalidInput : public Error {
 public:
  using Error::Error;
};

// The machine failed: a GPU error, a missing library, a full disk.
class MachineError : public Error {
 public:
  using Error::Error;
};

class OutOfMemory : public MachineError {
 public:
  using MachineError::MachineError;
};

// Training cannot go on. The model still holds its last good state.
class Diverged : public Error {
 public:
  using Error::Error;
};

// A model does not keep to its tolerance in 16 bits.
class Inaccurate : public Error {
 public:
  using Error::Error;
};

// Training stopped on request, between two steps.
class Interrupted : public Error {
 public:
  using Error::Error;
};

}  // namespace mezzo
