#include <gmock/gmock.h>

#include "mezzo/framework/data/remote_sets.h"
#include "mezzo/framework/net/hub.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/http_server.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

// A gzipped tar file with "batches/a.bin", which holds "abc".
std::string archive() {
  const std::vector<uint8_t> bytes = {
      31,  139, 8,   0,   0,   0,  0,  0,   2,   3,  75,  74,  44, 73,  206, 72, 45,  214, 79,  212, 75,  202,
      204, 99,  160, 13,  48,  0,  2,  51,  19,  19, 48,  13,  4,  232, 52,  16, 24,  35,  177, 129, 226, 134,
      6,   70,  102, 134, 12,  10, 6,  12,  116, 0,  165, 197, 37, 137, 69,  64, 235, 25,  70,  38,  72,  76,
      74,  102, 24,  5,   163, 96, 20, 140, 130, 81, 48,  242, 0,  0,   122, 16, 184, 39,  0,   8,   0,   0};
  return {bytes.begin(), bytes.end()};
}

class Downloading : public testing::Test {
 protected:
  Downloading() {
    setenv("MEZZO_CACHE_DIR", cache.path().c_str(), 1);
    setenv("MEZZO_DATA_MIRROR", server.url.c_str(), 1);
  }
  ~Downloading() override {
    for (const char* name : {"MEZZO_CACHE_DIR", "MEZZO_DATA_MIRROR"}) unsetenv(name);
  }

  ScratchFolder cache;
  std::map<std::string, std::string> files{
      {"/toy/plain", "abc"}, {"/toy/all.tar.gz", archive()}, {"/cifar10/cifar-10-binary.tar.gz", "<html>"}};
  HttpServer server{[this](const std::string& path, const std::string&) {
    return files.contains(path) ? "200 OK\r\n\r\n" + files[path] : "404 Not Found\r\n\r\n";
  }};
  RemoteSet toy{
      "toy", "", {{"plain", "900150983cd24fb0d6963f7d28e17f72"}, {"all.tar.gz", "5e605354d59a8672650de101a475ead7"}}};
};

TEST_F(Downloading, HappensOnceAndUnpacks) {
  for (int run = 0; run < 2; ++run) EXPECT_EQ(fetch(toy), cache.path("data/toy"));
  EXPECT_EQ(server.requests().size(), 2);
  EXPECT_EQ(cache.read("data/toy/plain"), "abc");
  EXPECT_EQ(cache.read("data/toy/a.bin"), "abc");
}

TEST_F(Downloading, AFailureIsNamedAndNotKept) {
  EXPECT_TRUE(refuses([] { load_dataset("cifar10"); }, {"cifar-10-binary.tar.gz", "checksum", "c32a1d4a"}));
  EXPECT_TRUE(refuses<MachineError>([] { load_dataset("mnist"); }, {"train-images-idx3-ubyte.gz", "404"}));
  for (const char* name : {"data/cifar10", "data/mnist"}) EXPECT_FALSE(std::filesystem::exists(cache.path(name)));
}

class Hub : public testing::Test {
 protected:
  Hub() {
    for (const auto& [name, value] : variables) setenv(name, value.c_str(), 1);
  }
  ~Hub() override {
    for (const auto& [name, value] : variables) unsetenv(name);
  }

  std::string content(const std::string& source = "hf:own/net") {
    HubModel model(source, [this](const std::string& text) { notices += text; });
    const std::optional<std::filesystem::path> file = model.file("weights");
    if (!file) model.require_online("weights");
    return folder.read(file.value().string());
  }
  void set(const char* variable, const std::string& value) {
    setenv(variable, (variables[variable] = value).c_str(), 1);
  }
  void forget() const { std::filesystem::remove_all(folder.path("ours")); }

  ScratchFolder folder;
  std::string notices;
  // One for each request, in turn.
  std::vector<std::string> replies;
  size_t asked = 0;
  HttpServer server{[this](const std::string&, const std::string&) { return replies.at(asked++ % replies.size()); }};
  std::map<const char*, std::string> variables = {{"MEZZO_CACHE_DIR", folder.path("ours")},
                                                  {"HF_HUB_CACHE", folder.path("theirs")},
                                                  {"HF_ENDPOINT", server.url + "/"},
                                                  {"HF_TOKEN", "secret"},
                                                  {"HF_HUB_OFFLINE", "0"}};
  // Of "abc".
  std::string digest = "X-Linked-Etag: \"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad\"\r\n";
};

TEST_F(Hub, GoesOnWhereAConnectionBroke) {
  replies = {"503 Busy\r\n\r\n", "200 OK\r\nContent-Length: 3\r\n\r\na",
             "206 Part\r\n" + digest + "Content-Range: bytes 1-2/3\r\n\r\nbc"};
  for (int run = 0; run < 2; ++run) EXPECT_EQ(content(), "abc");
  ASSERT_EQ(server.requests().size(), 3);
  EXPECT_THAT(server.requests()[2],
              testing::AllOf(testing::StartsWith("GET /own/net/resolve/main/weights "),
                             testing::HasSubstr("Range: bytes=1-"), testing::HasSubstr("Bearer secret")));
}

TEST_F(Hub, StartsAgainIfTheServerCannotResumeOrTheFileHasChanged) {
  for (const std::string& first :
       {std::string("200 OK\r\n\r\nabc"), "206 Part\r\n" + digest + "Content-Range: bytes 1-2/3\r\n\r\nbc"}) {
    forget();
    folder.write("ours/hub/own/net/main/weights.part", "x");
    replies = {first, "200 OK\r\n" + digest + "\r\nabc"};
    EXPECT_EQ(content(), "abc");
  }
}

TEST_F(Hub, NeverJoinsTwoVersions) {
  for (const auto& [before, after, whole] : {std::tuple{"ETag: \"1\"\r\n", "ETag: \"2\"\r\n", "xyz"},
                                             {"", "", "xyz"},
                                             {"ETag: \"1\"\r\n", "ETag: \"1\"\r\n", "ayz"}}) {
    forget();
    asked = 0;
    replies = {"200 OK\r\nContent-Length: 3\r\n" + std::string(before) + "\r\na",
               "206 Part\r\nContent-Range: bytes 1-2/3\r\n" + std::string(after) + "\r\nyz", "200 OK\r\n\r\nxyz"};
    EXPECT_EQ(content(), whole);
  }
}

TEST_F(Hub, CachesNothingButTheFile) {
  for (const char* body : {"<html>Log in</html>", "", R"({"error": "log in"})"}) {
    replies = {std::string("200 OK\r\n\r\n") + body};
    EXPECT_TRUE(refuses([] { PretrainedWeights::load("hf:own/net"); }, {"config.json", "something else"}));
    replies = {"404 No\r\n\r\n", replies[0]};
    asked = 0;
    EXPECT_TRUE(refuses([] { PretrainedWeights::load("hf:own/net"); }, {"model.safetensors", "something else"}));
    EXPECT_TRUE(std::filesystem::is_empty(folder.path("ours/hub/own/net/main")));
  }
}

TEST_F(Hub, RefusesAConfigBeforeItFetchesWeights) {
  for (const auto& [config, cause] :
       {std::pair<std::string, std::string>{R"({"architecture": "swin_tiny"})", "swin_tiny"},
        {R"({"model_type": "bert"})", "bert"},
        {"{\"a\": " + std::string(200'000, '[') + std::string(200'000, ']') + "}", "nested"}}) {
    forget();
    replies = {"200 OK\r\n\r\n" + config};
    EXPECT_TRUE(refuses([] { PretrainedWeights::load("hf:own/net"); }, {cause}));
  }
  EXPECT_THAT(server.requests(), testing::Each(testing::HasSubstr("config.json")));
}

TEST_F(Hub, WaitsAsLongAsItIsAskedTo) {
  replies = {"429 Slow\r\nRetry-After: 1\r\n\r\n", "200 OK\r\n\r\nabc",
             "429 Slow\r\nRateLimit: \"api\";r=0;t=9999\r\n\r\n"};
  EXPECT_EQ(content(), "abc");
  EXPECT_THAT(notices, testing::HasSubstr("trying again in 1 s"));
  EXPECT_TRUE(refuses<MachineError>([&] { content("hf:own/other"); }, {"in 9999 s"}));
}

TEST_F(Hub, FollowsTheVariablesOfItsOwnLibrary) {
  replies = {"200 OK\r\n\r\nabc"};
  set("HF_TOKEN", "");
  set("HF_TOKEN_PATH", folder.write("token", "stored\n"));
  content("hf:own/net@refs/pr/1");
  set("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
  content();
  EXPECT_THAT(server.requests(),
              testing::ElementsAre(testing::AllOf(testing::HasSubstr("/resolve/refs%2Fpr%2F1/weights "),
                                                  testing::HasSubstr("Bearer stored")),
                                   testing::Not(testing::HasSubstr("stored"))));
  set("HF_HUB_OFFLINE", "");
  set("TRANSFORMERS_OFFLINE", "1");
  EXPECT_TRUE(refuses([&] { content("hf:own/other"); }, {"TRANSFORMERS_OFFLINE"}));
  EXPECT_FALSE(HubModel("hf:own/net", {}).file("preprocessor_config.json"));
}

TEST_F(Hub, ShowsNoPassword) {
  replies = {"401 No\r\n\r\n"};
  set("HF_ENDPOINT", "http://me:hunter2@" + server.url.substr(7));
  try {
    content();
  } catch (const InvalidInput& error) {
    notices += error.what();
  }
  EXPECT_THAT(notices, testing::AllOf(testing::HasSubstr("401"), testing::Not(testing::HasSubstr("hunter2"))));
}

TEST_F(Hub, KeepsTheTokenFromTheHostThatItRedirectsTo) {
  HttpServer store([](const std::string&, const std::string&) { return "200 OK\r\n\r\nabc"; });
  replies = {"302 Found\r\n" + digest + "Location: " + store.url + "/blob\r\n\r\n"};
  EXPECT_EQ(content(), "abc");
  EXPECT_THAT(store.requests(), testing::ElementsAre(testing::Not(testing::HasSubstr("secret"))));
}

TEST_F(Hub, NamesWhatIsWrongAndUsesTheUsualCache) {
  replies = {"401 No\r\n\r\n", "200 OK\r\n" + digest + "\r\nabd", "404 No\r\n\r\n"};
  EXPECT_TRUE(refuses([&] { content(); }, {"401", "HF_TOKEN"}));
  EXPECT_TRUE(refuses([&] { content(); }, {"checksum"}));
  EXPECT_FALSE(HubModel("hf:own/net", {}).file("weights"));
  for (const char* name : {"hf:net", "hf:../net", "hf:own/net/more", "hf:own/net@"})
    EXPECT_TRUE(refuses([&] { HubModel(name, {}); }, {"hf:OWNER/NAME"}));
  setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_TRUE(refuses([&] { content(); }, {"HF_HUB_OFFLINE"}));
  folder.write("theirs/models--own--net/refs/main", "c0ffee");
  folder.write("theirs/models--own--net/snapshots/c0ffee/weights", "cached");
  EXPECT_EQ(content(), "cached");
  EXPECT_EQ(server.requests().size(), 3);
}

}  // namespace
}  // namespace mezzo
