#include "mezzo/models/onnx/classifier.h"

#include <absl/strings/escaping.h>
#include <google/protobuf/io/gzip_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <set>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/numerics/gap.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/random.h"
#include "mezzo/framework/train/evaluate.h"
#include "mezzo/models/onnx/annotations.h"
#include "mezzo/models/onnx/graph.h"
#include "mezzo/models/onnx/head.h"
#include "mezzo/models/onnx/image_input.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

namespace io = google::protobuf::io;

// A file for one batch size has that size in the shapes of its Reshape nodes, and most often as their first.
void open_batch(onnx::Graph& graph, int64_t batch) {
  std::map<std::string, const onnx::Weight*> constants;
  for (const onnx::Weight& weight : graph.weight()) constants[weight.name()] = &weight;
  std::set<std::string> varying = {image_input_of(graph)->name()};
  for (onnx::Node& node : *graph.mutable_node()) {
    if (node.op() == "Constant" && node.attribute_size() == 1 && node.attribute(0).has_tensor() &&
        node.output_size() == 1)
      constants[node.output(0)] = &node.attribute(0).tensor();
    if (std::ranges::none_of(node.input(), [&](const std::string& name) { return varying.contains(name); }) ||
        node.op() == "Shape")
      continue;
    varying.insert(node.output().begin(), node.output().end());
    if (node.op() != "Reshape" || node.input_size() != 2 || node.output_size() != 1 ||
        !constants.contains(node.input(1)))
      continue;
    Shape sizes = values_of(*constants.at(node.input(1))).integers();
    if (sizes.empty() || sizes[0] <= 0 || sizes[0] % batch != 0) continue;
    sizes[0] = std::ranges::count(sizes, -1) > 0 ? 0 : -1;
    onnx::Weight& opened = *graph.add_weight();
    opened.set_name(node.output(0) + "/shape");
    opened.set_element(onnx::i64);
    set_values(opened, Tensor::from_integers(sizes, {std::ssize(sizes)}));
    node.set_input(1, opened.name());
    node.clear_attribute();
  }
  for (onnx::Port* port : {image_input_of(graph), graph.mutable_output(0)}) {
    onnx::Port::Axis& axis = *port->mutable_type()->mutable_tensor()->mutable_shape()->mutable_axis(0);
    axis.Clear();
    axis.set_symbol("batch");
  }
}

// Whether an image gives the same by itself as in a batch.
bool takes_any_batch(OnnxModel& model, const OnnxImageInput& input) try {
  const Scoped callers_state(random_state(), random_state());
  const Tensor images =
      random_normal({3, input.height > 0 ? input.height : 224, input.width > 0 ? input.width : 224, input.channels});
  const EvaluationMode mode(model);
  const NoGrad no_grad;
  const Tensor together = slice(model(images), 0, 2, 3);
  const Tensor alone = model(slice(images, 0, 2, 3));
  return alone.shape() == together.shape() && relative_error(alone.values(), together.values()) < 1e-3;
} catch (const InvalidInput&) {
  return false;
}

// A checkpoint's header has room for 32 MiB.
std::string packed_without_weights(onnx::Model& model) {
  constexpr size_t kMostBytes = 16 << 20;
  std::vector<std::pair<onnx::Weight*, onnx::Weight>> taken;
  for (onnx::Weight& weight : *model.mutable_graph()->mutable_weight()) {
    if (role_of(weight) != WeightRole::kParameter && role_of(weight) != WeightRole::kStatistic) continue;
    onnx::Weight bare;
    bare.set_name(weight.name());
    bare.set_element(weight.element());
    *bare.mutable_shape() = weight.shape();
    *bare.mutable_property() = weight.property();
    weight.Swap(&taken.emplace_back(&weight, std::move(bare)).second);
  }
  std::string bytes;
  {
    io::StringOutputStream plain(&bytes);
    io::GzipOutputStream zipped(&plain);
    require(model.SerializeToZeroCopyStream(&zipped) && zipped.Close() && bytes.size() <= kMostBytes,
            "its constants take over 16 MiB, which a checkpoint has no room for");
  }
  for (auto& [weight, whole] : taken) weight->Swap(&whole);
  return absl::Base64Escape(bytes);
}

OnnxSource source_for(const ModelCard& card) {
  OnnxSource source{.name = card.model, .is_blank = true};
  std::string bytes;
  require(card.graph != nullptr, "{}: the card has no graph; PretrainedWeights::load() gives one that has", card.model);
  const bool is_text = absl::Base64Unescape(*card.graph, &bytes);
  io::ArrayInputStream plain(bytes.data(), static_cast<int>(bytes.size()));
  io::GzipInputStream zipped(&plain);
  require(is_text && source.model.ParseFromZeroCopyStream(&zipped) && source.model.has_graph(),
          "the stored graph of {} is damaged", card.model);
  const OnnxImageInput input(*source.model.mutable_graph());
  const ImageFormat& format = card.format;
  require((input.height == 0 || input.height == format.height) && (input.width == 0 || input.width == format.width) &&
              input.channels == format.channels,
          "{} was exported for images of {}x{} with {} channels, not of {}x{} with {}; export it for those", card.model,
          input.height, input.width, input.channels, format.height, format.width, format.channels);
  renew_head(*source.model.mutable_graph(), std::ssize(card.classes));
  return source;
}

}  // namespace

OnnxClassifier::OnnxClassifier(std::string head, bool channels_first, OnnxSource& source)
    : OnnxModel(std::move(source), {channels_first}), head_(std::move(head)) {}

OnnxClassifier::OnnxClassifier(OnnxSource source)
    : OnnxClassifier(head_layer_of(source.model.graph()), OnnxImageInput(*source.model.mutable_graph()).channels_first,
                     source) {}

OnnxClassifier::OnnxClassifier(const ModelCard& card) : OnnxClassifier(source_for(card)) {}

OnnxClassifier OnnxClassifier::read(OnnxSource source, ModelCard& card,
                                    const std::function<void(const std::string&)>& notice) {
  const std::string name = source.name;
  onnx::Graph& graph = *source.model.mutable_graph();
  const OnnxImageInput input = naming_file(name, [&] {
    const ImportedGraph checked(source.model);
    require(image_input_of(graph) != nullptr,
            "it is no image classifier, which has one floating-point input of four axes; train it with the library's "
            "OnnxModel");
    OnnxImageInput given(graph);
    const FoundHead head = find_head(graph);
    if (!head.dropped.empty())
      notice(fmt::format("{} ends in a {}, which is left out, so that it gives logits", name, head.dropped));
    card.multi_label = head.dropped == "Sigmoid";
    card.classes = numbered_classes(head.classes);
    if (given.batch > 0) open_batch(graph, given.batch);
    card.graph = std::make_shared<std::string>(packed_without_weights(source.model));
    return given;
  });
  card.format = {input.height, input.width, input.channels};
  OnnxClassifier classifier(std::move(source));
  require(input.batch == 0 || takes_any_batch(classifier, input),
          "{}: it takes batches of {} alone; export it with dynamic_shapes=({{0: torch.export.Dim(\"batch\")}},)", name,
          input.batch);
  return classifier;
}

}  // namespace mezzo
