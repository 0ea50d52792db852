#pragma once

#include <optional>

#include "mezzo/framework/data/dataset.h"

namespace mezzo {

// A set as its reader finds it, before it is split.
struct Listing {
  // What the data says of one image.
  struct Entry {
    bool is_held_out = false;
    std::string subject;  // empty for none
  };

  // Of the images, with their entries.
  void keep(const std::function<bool(int64_t image)>& keeps);

  ImageSet images;
  std::vector<Entry> entries;
  std::vector<std::string> classes;
  std::vector<std::string> skipped;
  std::string source_of_subjects;  // such as "the column patient_id"
};

// These two give nothing if the folder has no such files.
std::optional<Dataset> read_idx(const std::filesystem::path& folder);
std::optional<Dataset> read_cifar(const std::filesystem::path& folder);

// The files and labels of an image folder, with no format yet. For evaluation, the training part may be left out.
Listing list_image_folder(const std::filesystem::path& folder, bool for_evaluation, const DatasetOptions& options);

// Likewise, of a table. A list has no header, and its labels follow its files, whatever else it holds.
Listing read_label_table(const std::filesystem::path& table, const DatasetOptions& options, bool is_list = false);
bool is_named_as_table(const std::filesystem::path& path);

// What a listing's files are like.
struct Survey {
  ImageFormat format;  // as they would be shown with no options
  double aspect = 1;   // width over height, and the area, of the median picture
  double area = 0;
  bool has_long_pictures = false;
};
// Also checks that they can be read.
Survey inspect_files(Listing& listing, const DatasetOptions& options);
ImageFormat format_for(const Survey& survey, const DatasetOptions& options);
// Reads sets of small files into memory, if they are few enough.
void hold_small_files(Dataset& data);

// Throws InvalidInput, naming `source`, if that many images would take over half the machine's memory.
void require_room(int64_t count, const ImageFormat& format, std::string_view source);

}  // namespace mezzo
