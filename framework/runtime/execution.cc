#include "mezzo/framework/runtime/execution.h"

#include "mezzo/framework/runtime/context.h"

namespace mezzo {

const ExecutionOptions& execution() { return thread_context().execution; }

ExecutionScope::ExecutionScope(const ExecutionOptions& options) : scoped_(thread_context().execution, options) {}

const std::vector<KernelChoice>& kernel_choices() { return thread_context().kept<std::vector<KernelChoice>>(); }

void note_kernel_choice(KernelChoice choice) {
  thread_context().kept<std::vector<KernelChoice>>().push_back(std::move(choice));
}

}  // namespace mezzo
