#include <nlohmann/json.hpp>

#include "mezzo/framework/numerics/blame.h"

namespace mezzo {

// As CBOR, which unlike JSON text holds inf, and names of any bytes.
std::optional<Blame> share_blame(const Group& group, const std::optional<Blame>& own) {
  if (group.size() == 1) return own;
  const auto fields = [](auto& of) {
    return std::tie(of.cause, of.layer, of.op, of.pass, of.nan, of.magnitude, of.loss_scale, of.site_op, of.sample,
                    of.model);
  };
  std::string packed;
  if (own) nlohmann::json::to_cbor(fields(*own), packed);
  const std::vector<std::string> all = group.gather(packed);
  for (int rank = 0; rank < group.size(); ++rank) {
    if (all[rank].empty()) continue;
    Blame blame{.rank = rank};
    fields(blame) = nlohmann::json::from_cbor(all[rank])
                        .get<std::tuple<Cause, std::string, std::string, Pass, bool, float, float, std::string,
                                        std::string, std::string>>();
    return blame;
  }
  return std::nullopt;
}

}  // namespace mezzo
