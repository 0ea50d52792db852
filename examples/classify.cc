// Prints the likeliest class of each image.
// usage: classify WEIGHTS IMAGE..., where WEIGHTS is a file, a folder or hf:OWNER/NAME

#include <mezzo/mezzo.h>

#include <iostream>

using namespace mezzo;

int main(int argc, char** argv) try {
  if (argc < 3) throw InvalidInput("usage: classify WEIGHTS IMAGE...");
  const TrainedModel model(argv[1]);
  model.classify({argv + 2, argv + argc}, [](const Classification& result) {
    std::cout << result.file << ": " << result.name << ", " << 100 * result.probability << "%\n";
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
