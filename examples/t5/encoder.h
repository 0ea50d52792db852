#pragma once

// The encoder of google/flan-t5-small, under the names of its weights. Nothing here speaks of precision.

#include <mezzo/mezzo.h>

#include <cmath>

namespace t5 {

using namespace mezzo;

inline constexpr int64_t kWidth = 512;
inline constexpr int64_t kHeads = 6;
inline constexpr int64_t kHeadWidth = 64;
inline constexpr int64_t kInner = kHeads * kHeadWidth;
inline constexpr int64_t kHidden = 1024;
inline constexpr int64_t kTokens = 32'128;
inline constexpr int kBlocks = 8;
inline constexpr int kBuckets = 32;

inline Linear projection(int64_t in, int64_t out) { return {in, out, {.bias = false}}; }

// For each query and key. Near keys have a bucket each, and far ones share buckets that grow up to a distance of 128.
inline Tensor distance_buckets(int length) {
  constexpr int kEachWay = kBuckets / 2;
  constexpr int kExact = kEachWay / 2;
  std::vector<int32_t> buckets;
  for (int query = 0; query < length; ++query) {
    for (int key = 0; key < length; ++key) {
      const int distance = std::abs(key - query);
      const int bucket =
          distance < kExact ? distance : kExact + static_cast<int>(2 * std::log2(distance / double{kExact}));
      buckets.push_back(std::min(bucket, kEachWay - 1) + (key > query ? kEachWay : 0));
    }
  }
  return Tensor::from_labels(buckets).view({length, length});
}

class SelfAttention : public Module {
 public:
  SelfAttention(std::shared_ptr<const Tensor> bias, bool is_first) : bias_(std::move(bias)) {
    if (is_first) add("relative_attention_bias", Embedding(kBuckets, kHeads));
  }

 private:
  Tensor forward(const Tensor& x) override {
    const auto heads = [&](Linear& layer) {
      return transpose(reshape(layer(x), {x.size(0), -1, kHeads, kHeadWidth}), 1, 2);
    };
    const Tensor mixed = attention(heads(q_), heads(k_), heads(v_), {.mask = *bias_, .scale = 1});
    return o_(reshape(transpose(mixed, 1, 2), {x.size(0), -1, kInner}));
  }

  std::shared_ptr<const Tensor> bias_;
  Linear& q_ = add("q", projection(kWidth, kInner));
  Linear& k_ = add("k", projection(kWidth, kInner));
  Linear& v_ = add("v", projection(kWidth, kInner));
  Linear& o_ = add("o", projection(kInner, kWidth));
};

class FeedForward : public Module {
  Tensor forward(const Tensor& x) override { return out_(gelu_tanh(gate_(x)) * in_(x)); }

  Linear& gate_ = add("wi_0", projection(kWidth, kHidden));
  Linear& in_ = add("wi_1", projection(kWidth, kHidden));
  Linear& out_ = add("wo", projection(kHidden, kWidth));
};

class Residual : public Module {
 public:
  template <class Branch>
  Residual(const std::string& name, Branch branch) : branch_(add(name, std::move(branch))) {}

 private:
  Tensor forward(const Tensor& x) override { return x + branch_(norm_(x)); }

  Module& branch_;
  RmsNorm& norm_ = add("layer_norm", RmsNorm(kWidth));
};

// One child under a name.
class Named : public Module {
 public:
  template <class Child>
  Named(const std::string& name, Child child) : child_(add(name, std::move(child))) {}

 private:
  Tensor forward(const Tensor& x) override { return child_(x); }

  Module& child_;
};

class Encoder : public Module {
 public:
  Encoder() {
    for (int i = 0; i < kBlocks; ++i) {
      blocks_.append(Named("layer", Sequential(Residual("SelfAttention", SelfAttention(bias_, i == 0)),
                                               Residual("DenseReluDense", FeedForward()))));
    }
    distances().freeze();
  }

  // Before each batch. `mask` is [batch, 1, 1, keys].
  void set_mask(const Tensor& buckets, const Tensor& mask) { *bias_ = permute(distances()(buckets), {2, 0, 1}) + mask; }

 private:
  Tensor forward(const Tensor& x) override { return norm_(blocks_(x)); }
  Module& distances() { return blocks_.layer("0.layer.0.SelfAttention.relative_attention_bias"); }

  std::shared_ptr<Tensor> bias_ = std::make_shared<Tensor>();
  Sequential& blocks_ = add("block", Sequential());
  RmsNorm& norm_ = add("final_layer_norm", RmsNorm(kWidth));
};

// Takes token ids, [batch, length], which end in zeros. It classifies the mean of the other tokens' features.
class Classifier : public Module {
 public:
  Classifier(int length, int64_t classes, Device device)
      : buckets_(distance_buckets(length).to(device)), head_(add("head", Linear(kWidth, classes))) {
    tokens_.freeze();
  }

 private:
  Tensor forward(const Tensor& ids) override {
    const Tensor present = where(ids, Tensor::full({}, 1, DType::kFloat32, ids.device()), 0);
    encoder_.set_mask(buckets_, reshape((present - 1) * 1e9F, {ids.size(0), 1, 1, -1}));
    const Tensor features = encoder_(tokens_(ids)) * reshape(present, {ids.size(0), -1, 1});
    return head_(sum_along(features, 1) / sum_along(present, 1, true));
  }

  Tensor buckets_;
  Embedding& tokens_ = add("shared", Embedding(kTokens, kWidth));
  Encoder& encoder_ = add("encoder", Encoder());
  Linear& head_;
};

}  // namespace t5
