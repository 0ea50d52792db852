#include "mezzo/tools/benchmarks/networks/workloads.h"

namespace mezzo::benchmark {

Workload workload_of(const std::string& name, const Setting& setting) {
  using S = const Setting&;
  const std::map<std::string, Workload (*)(S)> all = {
      {"llama_small", [](S s) { return llama(s, {768, 12, 4, 2048, 32'000, 1024}); }},
      {"llama_1b", [](S s) { return llama(s, {2048, 16, 8, 8192, 128'256, 2048}); }},
      {"llama_1b_lora", [](S s) { return llama(s, {2048, 16, 8, 8192, 128'256, 2048, 16}); }},
      {"bert", bert},
      {"unet", unet},
      {"densenet121", densenet},
      {"swin_tiny", swin},
      {"mixer", mixer},
      {"dit", dit},
      {"by_hand", by_hand},
      {"autoencoder", autoencoder},
      {"inception", inception},
      {"gpt2", [](S s) { return transformer(s, false, 768, 12, 1024); }},
      {"gpt2_medium", [](S s) { return transformer(s, false, 1024, 24, 512); }},
      {"vit_base", [](S s) { return transformer(s, true, 768, 12, 224); }},
      {"vit_small", [](S s) { return transformer(s, true, 384, 12, 160); }}};
  if (!all.contains(name)) throw InvalidInput("there is no network named " + name);
  return all.at(name)(setting);
}

}  // namespace mezzo::benchmark
