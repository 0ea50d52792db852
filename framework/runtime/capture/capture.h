#pragma once

#include <functional>
#include <string_view>

namespace mezzo {

// Runs `feed` now or, while a graph is being recorded, before each launch of that graph. It is how a step gets data
// from the host. What it writes must not come from the graph's own memory pool.
void feed_step(std::function<void()> feed);

// Makes this thread's steps start over, and record their functions afresh.
void outdate_captured_steps();

// Whether a CapturedStep is being recorded on this thread.
bool capturing();
// Throws InvalidInput if one is.
void forbid_in_capture(std::string_view action);

}  // namespace mezzo
