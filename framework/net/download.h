#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "mezzo/framework/runtime/error.h"

namespace mezzo {

// The server will not give the file, however often it is asked.
class DownloadRefused : public MachineError {
 public:
  DownloadRefused(const std::string& message, long http_status) : MachineError(message), status(http_status) {}

  long status;
};

// No connection could be made.
class Unreachable : public MachineError {
 public:
  using MachineError::MachineError;
};

struct Download {
  std::string url;
  // Sent to the URL's own host alone.
  std::string token;
  // In hexadecimal. Without it the file is held to the SHA-256 that the server states, if it states one.
  std::string md5;
  std::function<void(const std::string&)> on_notice;
  // Throws InvalidInput for a file that is not what was asked for, such as a page that asks to log in.
  std::function<void(const std::filesystem::path&)> check;
};

// Streams to FILE.part, and goes on from there after a broken connection or an earlier try. The file appears whole, of
// one version, or not at all, and once: of several processes, one downloads and the rest wait. Throws InvalidInput for
// a wrong checksum. No message shows a password in the URL.
void download_to(const std::filesystem::path& file, const Download& download);

// A gzipped tar file. Every file goes straight into the folder, whatever its path in the archive.
void unpack(const std::filesystem::path& archive_file, const std::filesystem::path& folder);

}  // namespace mezzo
