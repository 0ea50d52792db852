// Runs a Program tile by tile, with each value of a tile in the cache.

#include <algorithm>
#include <numeric>

#include "mezzo/framework/graph/program.h"
#include "mezzo/framework/kernels/vectors.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"

namespace mezzo {
namespace {

constexpr int64_t kTile = 1024;
constexpr int64_t kElementsInTask = 1 << 14;

// Evenly spaced places. `lane` is where a window's run lies among its parent's places.
struct Run {
  int64_t start;
  int64_t count;
  int64_t step;
  int64_t lane = 0;
};
using Runs = std::vector<Run>;

// Calls work(place, count, lane) for pieces of the runs, none of which crosses the end of a row of that length.
template <class Work>
void for_each_piece(const Runs& runs, int64_t row, Work work) {
  int64_t lane = 0;
  for (const Run& run : runs) {
    for (int64_t done = 0; done < run.count;) {
      const int64_t place = run.start + done * run.step;
      const int64_t left = run.count - done;
      const int64_t count = run.step == 0 ? left : std::min(left, ceil_div(row - place % row, run.step));
      work(Run{place, count, run.step, lane});
      done += count;
      lane += count;
    }
  }
}

void follow(const Program::Index& index, const Runs& parent, Runs& own) {
  own.clear();
  if (!index.window) {
    return for_each_piece(parent, index.axes[0].size, [&](const Run& piece) {
      int64_t place = index.offset;
      for (int64_t rest = piece.start; const auto& [size, stride] : index.axes) {
        place += rest % size * stride;
        rest /= size;
      }
      own.push_back({place, piece.count, piece.step * index.axes[0].stride});
    });
  }
  const auto [row, begin, end] = *index.window;
  for_each_piece(parent, row, [&](const Run& piece) {
    const int64_t column = piece.start % row;
    const auto before = [&](int64_t limit) {
      if (column >= limit) return int64_t{0};
      return piece.step == 0 ? piece.count : std::min(piece.count, ceil_div(limit - column, piece.step));
    };
    const int64_t first = before(begin);
    const int64_t place = piece.start / row * (end - begin) + column + first * piece.step - begin;
    if (before(end) > first) own.push_back({place, before(end) - first, piece.step, piece.lane + first});
  });
}

// What the pool's threads may use of a program's tensors.
struct Bindings {
  explicit Bindings(const Program& program) : flag(overflow_flag(Device::cpu())) {
    for (const Program::Value& value : program.values) {
      const bool is_draw = value.kind == Program::Value::Kind::kDraw;
      keys.push_back(is_draw ? *value.tensor.data<uint64_t>() : 0);
      sources.push_back(value.kind == Program::Value::Kind::kLoad ? Elements(value.tensor) : Elements(value.dtype));
    }
    for (const Program::Store& store : program.stores) targets.emplace_back(store.memory);
  }

  std::vector<Elements> sources;
  std::vector<uint64_t> keys;
  std::vector<Elements> targets;
  OverflowFlag flag;
};

// A value has only the lanes at which its index has a place.
class Interpreter {
 public:
  Interpreter(const Program& program, const Bindings& bindings)
      : program_(program),
        bindings_(bindings),
        runs_(program.indices.size()),
        lanes_(program.indices.size()),
        memory_(std::make_unique_for_overwrite<float[]>((program.values.size() + 2) * kTile)) {}

  void run_tile(int64_t begin, int64_t end) {
    runs_[0] = {{begin, lanes_[0] = end - begin, 1}};
    for (size_t i = 1; i < runs_.size(); ++i) {
      follow(program_.indices[i], runs_[program_.indices[i].parent], runs_[i]);
      lanes_[i] = 0;
      for (const Run& run : runs_[i]) lanes_[i] += run.count;
    }
    for (int i = 0; i < std::ssize(program_.values); ++i) compute(i);
    for (size_t i = 0; i < program_.stores.size(); ++i)
      bindings_.targets[i].write(begin, lanes_of(program_.stores[i].value));
  }

  std::span<float> lanes_of(int value) const {
    return {&memory_[(value + 2) * kTile], static_cast<size_t>(lanes_[program_.values[value].index])};
  }

 private:
  void compute(int number) {
    using Kind = Program::Value::Kind;
    const Program::Value& value = program_.values[number];
    const Elements& source = bindings_.sources[number];
    const std::span<float> out = lanes_of(number);
    if (value.kind == Kind::kMap) return map(value, source, out);
    if (value.kind == Kind::kSelect) return select(value, out);
    for (float* lane = out.data(); const Run& run : runs_[value.index]) {
      if (value.kind == Kind::kLoad) source.gather(run.start, run.step, {lane, static_cast<size_t>(run.count)});
      for (int64_t i = 0; value.kind == Kind::kDraw && i < run.count; ++i)
        lane[i] = DropRule{value.rule.b, 1}.factor(bindings_.keys[number], run.start + i * run.step);
      lane += run.count;
    }
  }

  void map(const Program::Value& value, const Elements& type, std::span<float> out) const {
    const auto operand = [&](int which, float constant, std::span<float> spare) {
      if (value.operands[which] >= 0) return lanes_of(value.operands[which]);
      std::ranges::fill(spare, constant);
      return spare;
    };
    const std::span<float> a = operand(0, 0, {&memory_[0], out.size()});
    const std::span<float> b = operand(1, value.rule.b, {&memory_[kTile], out.size()});
    const std::span<float> third = value.is_cast ? a : operand(2, value.rule.c, out);
    if (third.data() != out.data()) std::ranges::copy(third, out.begin());
    if (!value.is_cast) apply_in_vectors(value.rule, a, b, out);
    if (value.dtype != DType::kFloat32) type.round(out);
    if (value.watch) bindings_.flag.raise_if(sees_overflow(*value.watch, a, b, out));
  }

  void select(const Program::Value& value, std::span<float> out) const {
    std::ranges::fill(out, 0);
    for (size_t part = 0; part < value.operands.size(); ++part) {
      for (const float* from = lanes_of(value.operands[part]).data(); const Run& run : runs_[value.windows[part]]) {
        std::copy_n(from, run.count, &out[run.lane]);
        from += run.count;
      }
    }
  }

  const Program& program_;
  const Bindings& bindings_;
  std::vector<Runs> runs_;
  std::vector<int64_t> lanes_;
  std::unique_ptr<float[]> memory_;
};

// Each part of the sums takes some whole rows of one group. They add up in FP64.
Tensor run_with_sums(const Program& program, const Bindings& bindings) {
  const int64_t width = program.width;
  const int64_t rows = program.rows();
  const int64_t rows_in_part = std::min(rows, std::max<int64_t>(32, kElementsInTask / width));
  const int64_t parts = ceil_div(rows, rows_in_part);
  const int64_t sums_in_part = std::ssize(program.terms) * width;
  Tensor sums = Tensor::empty({program.groups, parts, std::ssize(program.terms), width});
  auto* out = sums.data<float>();
  const auto start_of = [&](int64_t part) { return (part / parts * rows + part % parts * rows_in_part) * width; };
  parallel_for(
      program.groups * parts, ceil_div(kElementsInTask, rows_in_part * width), [&](int64_t first, int64_t last) {
        Interpreter interpreter(program, bindings);
        std::vector<double> totals((last - first) * sums_in_part);
        int64_t part = first;
        for (int64_t begin = start_of(first); begin < start_of(last); begin += kTile) {
          const int64_t end = std::min(begin + kTile, start_of(last));
          interpreter.run_tile(begin, end);
          for (int64_t i = begin, count = 0; i < end; i += count) {
            if (i == start_of(part + 1)) ++part;
            count = std::min(end - i, width > 1 ? width - i % width : start_of(part + 1) - i);
            for (double* total = &totals[(part - first) * sums_in_part + i % width]; const int term : program.terms) {
              const float* values = &interpreter.lanes_of(term)[i - begin];
              if (width == 1)
                *total = std::reduce(values, values + count, *total, [](double a, double b) { return a + b; });
              if (width > 1) std::transform(values, values + count, total, total, std::plus());
              total += width;
            }
          }
        }
        std::ranges::copy(totals, out + first * sums_in_part);
      });
  return sums;
}

}  // namespace

std::optional<Tensor> run_program(Cpu, const Program& program) {
  const Bindings bindings(program);
  if (!program.terms.empty()) return run_with_sums(program, bindings);
  parallel_for(program.count, kElementsInTask, [&](int64_t begin, int64_t end) {
    Interpreter interpreter(program, bindings);
    for (; begin < end; begin += kTile) interpreter.run_tile(begin, std::min(begin + kTile, end));
  });
  return Tensor();
}

}  // namespace mezzo
