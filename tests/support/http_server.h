#pragma once

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <functional>
#include <mutex>
#include <thread>

namespace mezzo {

// On a port of the loopback interface that the system picks. `reply_to` gets a request's path and its whole text.
class HttpServer {
 public:
  explicit HttpServer(std::function<std::string(const std::string& path, const std::string& request)> reply_to)
      : reply_to_(std::move(reply_to)) {
    setenv("no_proxy", "127.0.0.1", 1);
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
  ~HttpServer() {
    shutdown(socket_, SHUT_RDWR);
    thread_.join();
    close(socket_);
  }

  std::vector<std::string> requests() {
    const std::scoped_lock lock(mutex_);
    return requests_;
  }

  std::string url;

 private:
  void answer(int client) {
    std::array<char, 4096> bytes{};
    recv(client, bytes.data(), bytes.size() - 1, 0);
    const std::scoped_lock lock(mutex_);
    const std::string& request = requests_.emplace_back(bytes.data());
    const std::string reply = "HTTP/1.0 " + reply_to_(request.substr(4, request.find(' ', 4) - 4), request);
    send(client, reply.data(), reply.size(), MSG_NOSIGNAL);
  }

  std::function<std::string(const std::string&, const std::string&)> reply_to_;
  std::mutex mutex_;
  std::vector<std::string> requests_;
  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
  std::thread thread_;
};

}  // namespace mezzo
