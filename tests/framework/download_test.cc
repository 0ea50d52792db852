#include "mezzo/framework/data/download.h"

#include <arpa/inet.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <map>
#include <thread>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

// Serves files over HTTP, on a port of the loopback interface that the system picks.
class Server {
 public:
  explicit Server(std::map<std::string, std::string> files) : files_(std::move(files)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    EXPECT_EQ(bind(socket_, reinterpret_cast<sockaddr*>(&address), size), 0);
    listen(socket_, 4);
    getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &size);
    url = "http://127.0.0.1:" + std::to_string(ntohs(address.sin_port));
    thread_ = std::thread([this] {
      for (int client = 0; (client = accept(socket_, nullptr, nullptr)) >= 0; close(client)) answer(client);
    });
  }
  ~Server() {
    shutdown(socket_, SHUT_RDWR);
    thread_.join();
    close(socket_);
  }

  std::string url;
  std::atomic<int> requests = 0;

 private:
  void answer(int client) {
    ++requests;
    std::array<char, 4096> request{};
    recv(client, request.data(), request.size() - 1, 0);
    const std::string target = request.data() + 4;
    const auto found = files_.find(target.substr(0, target.find(' ')));
    const std::string reply =
        found == files_.end() ? "HTTP/1.0 404 Not Found\r\n\r\n" : "HTTP/1.0 200 OK\r\n\r\n" + found->second;
    send(client, reply.data(), reply.size(), MSG_NOSIGNAL);
  }

  std::map<std::string, std::string> files_;
  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
  std::thread thread_;
};

// A gzipped tar file with "batches/a.bin", which holds "abc".
std::string archive() {
  const std::vector<uint8_t> bytes = {
      31,  139, 8,   0,   0,   0,  0,  0,   2,   3,  75,  74,  44, 73,  206, 72, 45,  214, 79,  212, 75,  202,
      204, 99,  160, 13,  48,  0,  2,  51,  19,  19, 48,  13,  4,  232, 52,  16, 24,  35,  177, 129, 226, 134,
      6,   70,  102, 134, 12,  10, 6,  12,  116, 0,  165, 197, 37, 137, 69,  64, 235, 25,  70,  38,  72,  76,
      74,  102, 24,  5,   163, 96, 20, 140, 130, 81, 48,  242, 0,  0,   122, 16, 184, 39,  0,   8,   0,   0};
  return {bytes.begin(), bytes.end()};
}

class Download : public testing::Test {
 protected:
  Download() {
    setenv("MEZZO_CACHE_DIR", cache.path().c_str(), 1);
    setenv("MEZZO_DATA_MIRROR", server.url.c_str(), 1);
    setenv("no_proxy", "127.0.0.1", 1);
  }
  ~Download() override {
    for (const char* name : {"MEZZO_CACHE_DIR", "MEZZO_DATA_MIRROR"}) unsetenv(name);
  }

  ScratchFolder cache;
  Server server{{{"/toy/plain", "abc"}, {"/toy/all.tar.gz", archive()}, {"/cifar10/cifar-10-binary.tar.gz", "<html>"}}};
  RemoteSet toy{
      "toy", "", {{"plain", "900150983cd24fb0d6963f7d28e17f72"}, {"all.tar.gz", "5e605354d59a8672650de101a475ead7"}}};
};

TEST_F(Download, HappensOnceAndUnpacks) {
  for (int run = 0; run < 2; ++run) EXPECT_EQ(fetch(toy), cache.path("data/toy"));
  EXPECT_EQ(server.requests, 2);
  EXPECT_EQ(cache.read("data/toy/plain"), "abc");
  EXPECT_EQ(cache.read("data/toy/a.bin"), "abc");
}

TEST_F(Download, AFailureIsNamedAndNotKept) {
  EXPECT_TRUE(refuses([] { load_dataset("cifar10"); }, {"cifar-10-binary.tar.gz", "checksum", "c32a1d4a"}));
  EXPECT_TRUE(refuses<MachineError>([] { load_dataset("mnist"); }, {"train-images-idx3-ubyte.gz", "404"}));
  for (const char* name : {"data/cifar10", "data/mnist"}) EXPECT_FALSE(std::filesystem::exists(cache.path(name)));
}

}  // namespace
}  // namespace mezzo
