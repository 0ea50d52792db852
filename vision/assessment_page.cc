#include <absl/strings/escaping.h>

#include <algorithm>
#include <numeric>

#include "mezzo/framework/image/framing.h"
#include "mezzo/framework/profile/html.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/vision/curves.h"
#include "mezzo/vision/trained_model.h"

namespace mezzo {
namespace {

constexpr std::string_view kPageStyle = R"(
svg { width: 480px; max-width: 100%; font-size: 11px } svg .title { font-size: 13px; font-weight: 600 }
.figures b { font-size: 20px; margin-right: 4px } .figures span { margin-right: 24px; white-space: nowrap }
.columns { display: flex; flex-wrap: wrap; gap: 0 48px } .columns > div { max-width: 100% }
.scroll { max-height: 480px; overflow: auto; width: fit-content; max-width: 100% }
.name { text-align: left; max-width: 240px; overflow: hidden; text-overflow: ellipsis }
.bad { color: #b3261e; font-weight: 600 }
.matrix td { padding: 3px 4px; min-width: 20px; text-align: center }
.matrix thead th { position: static; border: 0; padding: 4px; vertical-align: bottom }
.matrix thead div { writing-mode: sideways-lr; max-height: 120px; overflow: hidden; text-overflow: ellipsis; margin: auto }
img.matrix { width: 500px; max-width: 100%; image-rendering: pixelated; border: 1px solid #999 }
.gallery { display: flex; flex-wrap: wrap; gap: 16px }
figure { margin: 0; width: 324px; font-size: 12px; overflow-wrap: anywhere }
figure div { display: grid; grid-template-columns: 160px 160px; gap: 4px }
figure img { width: 160px; height: 100%; grid-row: 1; grid-column: 2 } figure img:first-child { grid-column: 1 }
small { color: #59636e }
)";

constexpr size_t kMaxClassesInCells = 30;
constexpr int64_t kMaxPictures = 24;

std::string percent(double value) { return std::isfinite(value) ? fmt::format("{:.1f}%", value) : "&ndash;"; }

std::string picture_tag(const Image& image, std::string_view attributes = "alt=''") {
  return fmt::format(R"(<img {} src="data:image/png;base64,{}">)", attributes, absl::Base64Escape(encode_png(image)));
}

std::string name_cell(const std::string& name) {
  return fmt::format(R"(<th class=name title="{0}">{0})", escaped(name));
}

std::string headline(const Assessment& assessment) {
  const Evaluation& all = assessment.evaluation;
  std::string html = "<p class=figures>";
  for (const auto& [name, value] : {std::pair{"top-1", all.top1},
                                    {"top-5", all.top5},
                                    {"balanced accuracy", all.balanced_accuracy},
                                    {"mean AP", all.mean_ap}}) {
    if (std::isfinite(value)) html += fmt::format("<span><b>{}</b>{}</span> ", percent(value), name);
  }
  return html + fmt::format("<span><b>{:.3f}</b>loss</span> <span><b>{}</b>images</span></p>\n", all.loss, all.images);
}

std::string class_table(const Assessment& assessment) {
  const std::vector<ClassScore>& scores = assessment.evaluation.classes;
  std::vector<size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](size_t i) { return scores[i].images + scores[i].guesses == 0; });
  std::ranges::stable_sort(order, {}, [&](size_t i) { return scores[i].images > 0 ? scores[i].recall() : INFINITY; });
  const bool several = assessment.images.is_multi_label();
  std::string html = fmt::format(
      "<div><h2>Classes</h2><p>The lowest recall comes first.</p><div class=scroll><table><thead><tr><th "
      "class=name>Class<th>Images<th>Precision<th>Recall{}<tbody>\n",
      several ? "<th>AP" : "");
  for (const size_t i : order) {
    html += fmt::format("<tr{}>{}<td>{}<td>{}<td>{}{}\n", scores[i].recall() == 0 ? " class=bad" : "",
                        name_cell(assessment.classes[i]), scores[i].images, percent(scores[i].precision()),
                        percent(scores[i].recall()), several ? "<td>" + percent(scores[i].average_precision) : "");
  }
  return html + "</table></div></div>\n";
}

// Blue for right and red for wrong, the deeper the larger its share of the row.
std::array<uint8_t, 3> shade_of(int64_t count, int64_t of_row, bool is_right) {
  const double depth = count == 0 ? 0 : 0.15 + 0.6 * static_cast<double>(count) / static_cast<double>(of_row);
  const auto towards = [&](double full) { return static_cast<uint8_t>(255 - depth * (255 - full)); };
  return is_right ? std::array{towards(31), towards(111), towards(235)}
                  : std::array{towards(220), towards(40), towards(30)};
}

std::string confusion_matrix(const Assessment& assessment, const std::vector<std::vector<int64_t>>& counts) {
  const size_t size = counts.size();
  std::string html = "<div><h2>Confusion matrix</h2><p>A row for each true class, and a column for each guess.</p>";
  const auto shade = [&](size_t truth, size_t guess) {
    return shade_of(counts[truth][guess], assessment.evaluation.classes[truth].images, truth == guess);
  };
  if (size > kMaxClassesInCells) {
    // Each pixel shows the deepest of its cells, or single mistakes would vanish.
    const auto side = static_cast<int64_t>(std::min<size_t>(size, 500));
    Image image{side, side, 3, std::vector<uint8_t>(side * side * 3, 255)};
    for (size_t cell = 0; cell < size * size; ++cell) {
      uint8_t* pixel = &image.pixels[(cell / size * side / size * side + cell % size * side / size) * 3];
      if (const auto colour = shade(cell / size, cell % size); colour[1] < pixel[1]) std::ranges::copy(colour, pixel);
    }
    return html + picture_tag(image, "class=matrix alt='The confusion matrix'") + "</div>\n";
  }
  html += "<table class=matrix><thead><tr><th>";
  for (const std::string& name : assessment.classes)
    html += fmt::format(R"(<th title="{0}"><div>{0}</div>)", escaped(name));
  for (size_t truth = 0; truth < size; ++truth) {
    html += fmt::format("{}\n<tr>{}", truth == 0 ? "<tbody>" : "", name_cell(assessment.classes[truth]));
    for (size_t guess = 0; guess < size; ++guess)
      html += counts[truth][guess] == 0 ? "<td>"
                                        : fmt::format(R"(<td style="background:#{:02x}">{})",
                                                      fmt::join(shade(truth, guess), ""), counts[truth][guess]);
  }
  return html + "</table></div>\n";
}

std::string commonest_confusions(const Assessment& assessment) {
  std::map<std::pair<int32_t, int32_t>, int64_t> counts;
  for (int64_t i = 0; i < assessment.images.size(); ++i) {
    if (!assessment.verdicts[i].is_right) ++counts[{assessment.images.labels[i], assessment.verdicts[i].telling}];
  }
  std::vector<std::pair<std::pair<int32_t, int32_t>, int64_t>> ranked(counts.begin(), counts.end());
  std::ranges::stable_sort(ranked, std::greater(), [](const auto& entry) { return entry.second; });
  ranked.resize(std::min<size_t>(ranked.size(), 25));
  std::string html =
      "<div><h2>Commonest confusions</h2><table><thead><tr><th class=name>Class<th class=name>Taken "
      "for<th>Images<tbody>\n";
  for (const auto& [pair, count] : ranked)
    html += fmt::format("<tr>{}{}<td>{}\n", name_cell(assessment.classes[pair.first]),
                        name_cell(assessment.classes[pair.second]), count);
  return ranked.empty() ? "" : html + "</table></div>\n";
}

// The part that the model saw.
Image thumbnail_of(const ImageSet& images, int64_t image, const ImageFormat& seen) {
  const int64_t width = std::min<int64_t>(seen.width, 160);
  const ImageFormat small{std::max<int64_t>(seen.height * width / seen.width, 1), width,     seen.channels, false,
                          {.fit = seen.resizing.fit, .fill = seen.resizing.fill}, seen.range};
  if (images.streams())
    return read_image(images.files[image], small,
                      [&](int64_t rows, int64_t columns) { return centre_box(rows, columns, seen); });
  return {small.height, small.width, small.channels,
          reformat(subset(images, [&](int64_t i) { return i == image; }), small).pixels};
}

// To lie over the picture, which it darkens where it is cold.
Image veil_of(const Tensor& heat) {
  Image veil{heat.size(0), heat.size(1), 4};
  for (const float value : heat.values()) {
    for (const float level :
         {std::min(2.5F * value, 1.0F), value * value * 0.85F, 0.25F * (1 - value), 0.7F - 0.25F * value})
      veil.pixels.push_back(static_cast<uint8_t>(255 * level));
  }
  return veil;
}

std::string caption_of(const Assessment& assessment, int64_t image) {
  const Verdict& verdict = assessment.verdicts[image];
  std::string truth;
  for (const int32_t label : assessment.images.classes_of(image))
    truth += (truth.empty() ? "" : ", ") + escaped(assessment.classes[label]);
  return fmt::format("<b{}>{}</b> at {}; labelled <b>{}</b><br><small>{}</small>", verdict.is_right ? "" : " class=bad",
                     escaped(assessment.classes[verdict.telling]), percent(100 * verdict.probability),
                     truth.empty() ? "nothing" : truth, escaped(assessment.name_of(image)));
}

std::string gallery(const TrainedModel& model, const Assessment& assessment) {
  const std::vector<Verdict>& verdicts = assessment.verdicts;
  const bool has_mistakes = !std::ranges::all_of(verdicts, &Verdict::is_right);
  std::vector<int64_t> shown(verdicts.size());
  std::iota(shown.begin(), shown.end(), 0);
  std::erase_if(
      shown, [&](int64_t i) { return (has_mistakes && verdicts[i].is_right) || std::isnan(verdicts[i].probability); });
  std::ranges::stable_sort(shown, {}, [&](int64_t i) {
    const float confidence =
        assessment.images.is_multi_label() ? std::abs(verdicts[i].probability - 0.5F) : verdicts[i].probability;
    return has_mistakes ? -confidence : confidence;
  });
  shown.resize(std::min(std::ssize(shown), has_mistakes ? kMaxPictures : kMaxPictures / 3));
  std::string html = fmt::format(
      "<h2>{}</h2><p>Each as the model saw it, and lit where it found the class that it names.</p><div "
      "class=gallery>\n",
      has_mistakes ? "The most confident mistakes" : "No mistakes: the least confident answers");
  for (const int64_t image : shown) {
    const std::string picture = picture_tag(thumbnail_of(assessment.images, image, model.card().format));
    const Tensor heat = model.heat_map(assessment.images, image, verdicts[image].telling);
    html += fmt::format("<figure><div>{}{}</div><figcaption>{}</figcaption></figure>\n", picture,
                        heat.defined() ? picture + picture_tag(veil_of(heat), "alt='Heat map'") : "",
                        caption_of(assessment, image));
  }
  return html + "</div>\n";
}

}  // namespace

std::string TrainedModel::page_of(const Assessment& assessment) const {
  std::string html = page_head(fmt::format("{} on {}", card_.model, escape_controls(assessment.data)), kPageStyle);
  html += fmt::format("<p><small>{}</small></p>{}", escaped(escape_controls(source_)), headline(assessment));
  const std::string curves =
      trained_on_ ? learning_curves(std::filesystem::path(source_).parent_path() / "metrics.jsonl") : "";
  if (!curves.empty()) html += "<h2>Learning curves</h2>\n" + curves;
  html += "<div class=columns>" + class_table(assessment);
  if (const auto counts = assessment.confusion(); !counts.empty()) html += confusion_matrix(assessment, counts);
  if (!assessment.images.is_multi_label()) html += commonest_confusions(assessment);
  return html + "</div>\n" + gallery(*this, assessment);
}

}  // namespace mezzo
