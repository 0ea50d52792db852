#include <algorithm>
#include <ranges>

#include <fcntl.h>
#include <sys/file.h>
#include "mezzo/framework/data/remote_sets.h"
#include "mezzo/framework/net/download.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

const std::vector<RemoteSet>& remote_sets() {
  static const std::vector<RemoteSet> kSets = {
      {"cifar10", "https://www.cs.toronto.edu/~kriz", {{"cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"}}},
      {"cifar100",
       "https://www.cs.toronto.edu/~kriz",
       {{"cifar-100-binary.tar.gz", "03b5dce01913d631647c71ecec9e9cb8"}}},
      {"fashion-mnist",
       "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
       {{"train-images-idx3-ubyte.gz", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"},
        {"train-labels-idx1-ubyte.gz", "25c81989df183df01b3e8a0aad5dffbe"},
        {"t10k-images-idx3-ubyte.gz", "bef4ecab320f06d8554ea6380940ec79"},
        {"t10k-labels-idx1-ubyte.gz", "bb300cfdad3c16e7a12a480ee83cd310"}}},
      // The Common Visual Data Foundation's mirror of the authors' files.
      {"mnist",
       "https://storage.googleapis.com/cvdf-datasets/mnist",
       {{"train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"},
        {"train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"},
        {"t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"},
        {"t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"}}}};
  return kSets;
}

}  // namespace

const RemoteSet* find_remote_set(std::string_view name) {
  const auto found = std::ranges::find(remote_sets(), name, &RemoteSet::name);
  return found == remote_sets().end() ? nullptr : &*found;
}

std::filesystem::path fetch(const RemoteSet& set, const DatasetOptions& options) {
  namespace fs = std::filesystem;
  const fs::path cache = cache_folder("data");
  require(!cache.empty(), "{} needs a folder to download to; set MEZZO_CACHE_DIR", set.name);
  fs::path folder = cache / set.name;
  if (fs::exists(folder)) return folder;

  // Of several runs that start together, one downloads and the rest wait.
  fs::create_directories(cache);
  const File lock(cache, O_RDONLY);
  flock(lock.descriptor(), LOCK_EX);
  if (fs::exists(folder)) return folder;

  const fs::path draft = cache / (set.name + ".part");
  const fs::path mirror = environment_variable("MEZZO_DATA_MIRROR");
  const std::string site = mirror.empty() ? set.site : (mirror / set.name).string();
  for (const auto& [file, md5] : set.parts) {
    download_to(draft / file, {fmt::format("{}/{}", site, file), "", md5, options.on_notice});
    if (!file.ends_with(".tar.gz")) continue;
    unpack(draft / file, draft);
    fs::remove(draft / file);
  }
  fs::rename(draft, folder);
  return folder;
}

std::string remote_set_names() {
  return fmt::format("{}", fmt::join(remote_sets() | std::views::transform(&RemoteSet::name), ", "));
}

}  // namespace mezzo
