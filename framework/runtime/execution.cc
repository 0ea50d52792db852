#include "mezzo/framework/runtime/execution.h"

#include <utility>

namespace mezzo {
namespace {

thread_local ExecutionOptions current_options;
thread_local std::vector<KernelChoice> choices;

}  // namespace

const ExecutionOptions& execution() { return current_options; }

ExecutionScope::ExecutionScope(const ExecutionOptions& options) : scoped_(current_options, options) {}

const std::vector<KernelChoice>& kernel_choices() { return choices; }

void note_kernel_choice(KernelChoice choice) { choices.push_back(std::move(choice)); }

}  // namespace mezzo
