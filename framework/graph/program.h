// What one fused kernel does, in single assignments. The CPU interprets it, and a GPU compiles it.

#pragma once

#include <algorithm>
#include <string>

#include "mezzo/framework/graph/light_ops.h"

namespace mezzo {

// Tensors with the same number of elements, for one pass.
struct Request {
  using Result = bool;  // for patterns.h: whether a tuned kernel has done it

  std::vector<Tensor> roots() const;

  std::vector<Tensor> stored;
  std::vector<Tensor> targets;  // the memory for each of those, if the caller has it
  std::vector<Tensor> checked;  // computed for their overflow checks alone
  // Each is seen as [groups, rows, width], and summed over its rows.
  std::vector<Tensor> terms;
  int64_t groups = 1;
  int64_t width = 1;
  // To be stored too, where that saves loads.
  std::vector<Tensor> siblings;
};

struct Program {
  // A place in a flat tensor, as a function of an earlier index. Index 0 counts the program's elements.
  struct Index {
    struct Axis {
      bool operator==(const Axis&) const = default;

      int64_t size;
      int64_t stride;
    };
    // The part of each row that one operand of a concatenation fills. Elsewhere the index has no place.
    struct Window {
      bool operator==(const Window&) const = default;
      bool is_every_other() const { return row == 2 && end - begin == 1; }

      int64_t row;
      int64_t begin;
      int64_t end;
    };
    bool operator==(const Index&) const = default;
    bool is_in_pairs() const { return pair_step != 0 && !is_uniform; }

    int parent = 0;
    std::vector<Axis> axes;  // innermost first
    int64_t offset = 0;
    std::optional<Window> window;
    // These follow from the rest, and from the parent.
    bool is_uniform = false;  // over the elements of a pack; otherwise they are neighbours
    bool repeats = false;
    bool has_gaps = false;
    // Where two tensors are interleaved, each is computed for both lanes of a pair. Neighbouring pairs then lie 1 or 2
    // places apart, the latter at even or odd places. That holds only for packs of more than one.
    int pair_step = 0;
    bool is_odd = false;
  };

  struct Value {
    enum class Kind : uint8_t {
      kLoad,
      kDraw,  // dropout's factor, with `tensor` as the key
      kMap,
      kSelect,  // the operand whose window has a place, or 0
    };
    bool operator==(const Value& other) const;

    Kind kind;
    int index;
    DType dtype;
    Tensor tensor;
    MapRule rule{};  // for a draw, b is the probability
    std::optional<MapWatch> watch;
    bool is_cast = false;
    std::vector<int> operands;  // of a map: a, b and third, or -1 for the rule's constant
    std::vector<int> windows;
  };

  struct Store {
    int value;
    Tensor pending;
    Tensor memory;
  };

  int64_t largest_tensor() const;
  int64_t rows() const { return count / groups / width; }
  bool is_in_pairs(const Index& index) const { return pack > 1 && index.is_in_pairs(); }
  // Such a window has a place for every pack.
  bool starts_pairs(const Index& index) const { return is_in_pairs(index) && indices[index.parent].pair_step == 0; }

  Device device;
  int64_t count = 0;
  // How many neighbouring elements every index keeps together, up to 8.
  int64_t pack = 8;
  std::vector<Index> indices{1};
  std::vector<Value> values;
  std::vector<Store> stores;
  std::vector<int> terms;
  int64_t groups = 1;
  int64_t width = 1;
  std::vector<std::shared_ptr<const GraphNode>> checked;
  std::vector<std::string> ops;  // whose nodes it holds, if a profile is watching
};

// Equal things get one number (value numbering).
template <class T>
int number_of(std::vector<T>& known, T item) {
  const auto found = std::ranges::find(known, item) - known.begin();
  if (found == std::ssize(known)) known.push_back(std::move(item));
  return static_cast<int>(found);
}

// Whether it is a view that a GPU copies in tiles, faster than a program could.
bool is_large_transposition(const GraphNode& node);

// Computes what the program cannot hold, and allocates what it stores.
Program lower(const Request& request);

// Returns the partial sums, as evaluate() does. Empty, with nothing done, if the machine has no compiler for it.
std::optional<Tensor> run_program(Cpu, const Program& program);
std::optional<Tensor> run_program(Cuda, const Program& program);

}  // namespace mezzo
