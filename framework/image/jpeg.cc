#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "mezzo/framework/image/stored_picture.h"

// These need FILE and size_t first, and each other in this order.
#include <jpeglib.h>
//
#include <jerror.h>

namespace mezzo {
namespace {

[[noreturn]] void throw_error(j_common_ptr decoder) {
  char message[JMSG_LENGTH_MAX];
  decoder->err->format_message(decoder, message);
  fail("a damaged JPEG: {}", static_cast<const char*>(message));
}

using Release = std::unique_ptr<jpeg_decompress_struct, decltype(&jpeg_destroy_decompress)>;

// Blocks that the data no longer reaches have no coefficients. This counts those at the end of the last row.
int64_t count_lost_blocks(std::span<const uint8_t> file) {
  jpeg_error_mgr errors{};
  jpeg_decompress_struct decoder{.err = jpeg_std_error(&errors)};
  errors.error_exit = throw_error;
  errors.emit_message = [](j_common_ptr, int) {};
  jpeg_create_decompress(&decoder);
  const Release release(&decoder, jpeg_destroy_decompress);
  jpeg_mem_src(&decoder, file.data(), file.size());
  jpeg_read_header(&decoder, TRUE);
  jvirt_barray_ptr blocks = *jpeg_read_coefficients(&decoder);
  const jpeg_component_info& first = *decoder.comp_info;
  const std::span row(*decoder.mem->access_virt_barray(reinterpret_cast<j_common_ptr>(&decoder), blocks,
                                                       first.height_in_blocks - 1, 1, FALSE),
                      first.width_in_blocks);
  const auto has_data = [](const JBLOCK& block) { return std::ranges::count(block, 0) < DCTSIZE2; };
  return std::find_if(row.rbegin(), row.rend(), has_data) - row.rbegin();
}

// Whether data that ends here loses no more than a corner: one unit of blocks, or a hundredth of the picture.
bool is_nearly_read(const jpeg_decompress_struct& decoder) {
  if (decoder.arith_code != 0 || decoder.input_scan_number == 0 || decoder.input_iMCU_row + 1 < decoder.total_iMCU_rows)
    return false;
  if (decoder.progressive_mode != 0) {
    const auto is_whole = [](const auto& missing_bits) { return std::ranges::count(missing_bits, 0) == DCTSIZE2; };
    return decoder.coef_bits != nullptr &&
           std::all_of(decoder.coef_bits, decoder.coef_bits + decoder.num_components, is_whole);
  }
  if (decoder.Ss != 0 || decoder.comps_in_scan < decoder.num_components) return false;
  return decoder.total_iMCU_rows >= 100 ||
         count_lost_blocks(*static_cast<const std::span<const uint8_t>*>(decoder.client_data)) <=
             std::max<int64_t>(decoder.max_h_samp_factor,
                               decoder.comp_info->width_in_blocks * decoder.total_iMCU_rows / 100);
}

// Viewers pass over stray bytes and an end that is missing. Only what loses part of the picture is an error.
void judge_warning(j_common_ptr common, int level) {
  if (level >= 0) return;
  const auto* decoder = reinterpret_cast<j_decompress_ptr>(common);
  const int code = common->err->msg_code;
  const bool may_hide_loss = decoder->progressive_mode != 0 || decoder->arith_code != 0;
  const bool ends_early = code == JWRN_HIT_MARKER || (code == JWRN_JPEG_EOF && may_hide_loss);
  if (code == JWRN_HUFF_BAD_CODE || code == JWRN_ARITH_BAD_CODE || code == JWRN_MUST_RESYNC ||
      (ends_early && !is_nearly_read(*decoder)))
    throw_error(common);
}

class Jpeg final : public StoredPicture {
 public:
  explicit Jpeg(std::span<const uint8_t> file) : file_(file) {
    decoder_.client_data = &file_;
    decoder_.err = jpeg_std_error(&errors_);
    errors_.error_exit = throw_error;
    errors_.emit_message = judge_warning;
    jpeg_create_decompress(&decoder_);
    jpeg_mem_src(&decoder_, file.data(), file.size());
    for (const int marker : {JPEG_APP0 + 1, JPEG_APP0 + 2}) jpeg_save_markers(&decoder_, marker, 0xFFFF);
    jpeg_read_header(&decoder_, TRUE);
    set_size(decoder_.image_height, decoder_.image_width);
    require(decoder_.out_color_space != JCS_UNKNOWN, "a JPEG of {} channels", decoder_.num_components);

    for (const auto* marker = decoder_.marker_list; marker != nullptr && exif.empty(); marker = marker->next) {
      const std::string_view content(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (content.starts_with(kExifHeader)) exif = content;
    }
    JOCTET* profile = nullptr;
    unsigned size = 0;
    if (jpeg_read_icc_profile(&decoder_, &profile, &size) != 0) icc_profile.assign(profile, profile + size);
    std::free(profile);
  }

  Image read(Box& box, double reduction) override {
    const bool lossless = decoder_.Ss != 0 && decoder_.progressive_mode == 0;
    // A file of several scans is held whole, at two bytes a value. Others shrink as they are read.
    const int64_t values = height * width * decoder_.num_components;
    const int64_t shrinking = std::clamp<int64_t>(static_cast<int64_t>(reduction) / 4, 1, 8);
    const bool is_read_whole = lossless || decoder_.data_precision > 8;
    reserve((is_read_whole ? values * kDeepBytes : values / shrinking / shrinking) +
            (jpeg_has_multiple_scans(&decoder_) != 0 ? 2 * values : 0));
    if (decoder_.data_precision > 12) return read_whole<J16SAMPLE>(jpeg16_read_scanlines);
    if (decoder_.data_precision > 8) return read_whole<J12SAMPLE>(jpeg12_read_scanlines);
    return lossless ? read_whole<JSAMPLE>(jpeg_read_scanlines) : read_part(box, reduction);
  }

  bool is_plain() override {
    const int channels = decoder_.num_components;
    const auto sampled = [&](int channel, int across, int down) {
      return decoder_.comp_info[channel].h_samp_factor == across && decoder_.comp_info[channel].v_samp_factor == down;
    };
    const bool usual_colour = decoder_.jpeg_color_space == JCS_YCbCr && sampled(1, 1, 1) && sampled(2, 1, 1) &&
                              (sampled(0, 1, 1) || sampled(0, 2, 1) || sampled(0, 2, 2));
    return decoder_.data_precision == 8 && decoder_.arith_code == 0 && decoder_.Ss == 0 &&
           jpeg_has_multiple_scans(&decoder_) == 0 && (usual_colour || (channels == 1 && sampled(0, 1, 1))) &&
           !changes_colours(icc_profile, channels);
  }

 private:
  template <class Sample, class ReadRows>
  Image read_whole(ReadRows read_rows) {
    jpeg_start_decompress(&decoder_);
    const int bits = decoder_.data_precision;
    DeepImage deep{decoder_.output_components, false, {0, std::exp2(bits) - 1}};
    deep.values.reserve(height * width * deep.channels);
    std::vector<Sample> row(width * deep.channels);
    while (decoder_.output_scanline < height) {
      Sample* start = row.data();
      read_rows(&decoder_, &start, 1);
      deep.values.insert(deep.values.end(), row.begin(), row.end());
    }
    if (bits <= 8 || deep.channels == 4) keep_range_of_type();
    return to_levels(deep);
  }

  Image read_part(Box& box, double reduction) {
    // The transform shrinks cheaply but filters poorly, so at least a halving is left to resample().
    while (decoder_.scale_denom < 8 && reduction >= 4) {
      decoder_.scale_num = 1;
      decoder_.scale_denom *= 2;
      reduction /= 2;
      box = {box.left / 2, box.top / 2, box.width / 2, box.height / 2};
    }
    jpeg_start_decompress(&decoder_);

    const auto span_of = [&](double start, double length, double other_length, JDIMENSION limit) {
      const double margin = 3 + 3 * reduction * std::max(length / other_length, 1.0);  // the widest filter's reach
      return std::pair(static_cast<JDIMENSION>(std::max(start - margin, 0.0)),
                       static_cast<JDIMENSION>(std::min<double>(std::ceil(start + length + margin), limit)));
    };
    auto [left, right] = span_of(box.left, box.width, box.height, decoder_.output_width);
    const auto [top, bottom] = span_of(box.top, box.height, box.width, decoder_.output_height);
    JDIMENSION columns = right - left;
    jpeg_crop_scanline(&decoder_, &left, &columns);
    if (top > 0) jpeg_skip_scanlines(&decoder_, top);
    box.left -= left;
    box.top -= top;

    Image image{bottom - top, columns, decoder_.output_components};
    image.pixels.resize(image.height * image.width * image.channels);
    while (decoder_.output_scanline < bottom) {
      JSAMPLE* row = &image.pixels[(decoder_.output_scanline - top) * image.width * image.channels];
      jpeg_read_scanlines(&decoder_, &row, 1);
    }
    return image;
  }

  std::span<const uint8_t> file_;
  jpeg_error_mgr errors_{};
  jpeg_decompress_struct decoder_{};
  Release release_{&decoder_, jpeg_destroy_decompress};
};

}  // namespace

std::unique_ptr<StoredPicture> open_jpeg(std::span<const uint8_t> file) { return std::make_unique<Jpeg>(file); }

}  // namespace mezzo
