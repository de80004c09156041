// The only file that knows oneDNN's API. Its scratchpad and its reordered weights are part of the planned workspace.

#include <oneapi/dnnl/dnnl.hpp>

#include "engine/backends/cpu/products/convolutions.h"
#include "engine/memory/placement.h"
#include "engine/ops/convolution.h"
#include "engine/tensor/arithmetic.h"

namespace traind::cpu {
namespace {

using dnnl::memory;

const dnnl::engine& engine() {
  static const dnnl::engine instance = [] {
    // Executors own their primitives. A cache would only keep the code of past phases resident.
    dnnl::set_primitive_cache_capacity(0);
    return dnnl::engine(dnnl::engine::kind::cpu, 0);
  }();
  return instance;
}

memory::dims to_dims(const Dims& dims) { return {dims.begin(), dims.end()}; }

// oneDNN always names the channels second, and takes the layout from the strides.
memory::desc channels_last(const Shape& shape, int64_t groups = 1) {
  memory::dims dims = to_dims(shape);
  memory::dims strides = to_dims(Layout::dense(shape).strides);
  std::rotate(dims.begin() + 1, dims.end() - 1, dims.end());
  std::rotate(strides.begin() + 1, strides.end() - 1, strides.end());
  if (groups > 1) {
    dims[0] /= groups;
    strides.insert(strides.begin(), dims[0] * strides[0]);
    dims.insert(dims.begin(), groups);
  }
  return {dims, memory::data_type::f32, strides};
}

dnnl::primitive_attr planned_scratchpad() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

dnnl::primitive_desc describe(const OpDef* op, const Convolution& conv, const memory::desc& weight) {
  const memory::desc x = channels_last(conv.input_shape());
  const memory::desc y = channels_last(conv.output_shape());
  const memory::desc any(weight.dims(), memory::data_type::f32, memory::format_tag::any);
  const memory::dims strides = to_dims(conv.window.along(&WindowAxis::stride));
  const memory::dims padding = to_dims(conv.window.along(&WindowAxis::padding));
  memory::dims gaps = to_dims(conv.window.along(&WindowAxis::dilation));
  for (auto& gap : gaps) --gap;

  constexpr auto kDirect = dnnl::algorithm::convolution_direct;
  dnnl::convolution_forward::primitive_desc forward(
      {dnnl::prop_kind::forward_training, kDirect, x, any, y, strides, gaps, padding, padding}, planned_scratchpad(),
      engine());
  if (op == &kConv) return forward;
  if (op == &kConvInputGradient) {
    return dnnl::convolution_backward_data::primitive_desc({kDirect, x, any, y, strides, gaps, padding, padding},
                                                           planned_scratchpad(), engine(), forward);
  }
  return dnnl::convolution_backward_weights::primitive_desc({kDirect, x, any, y, strides, gaps, padding, padding},
                                                            planned_scratchpad(), engine(), forward);
}

class OneDnnConv final : public CpuKernel {
 public:
  explicit OneDnnConv(const Launch& launch)
      : op_(launch.op),
        conv_(launch.get<Convolution>()),
        plain_desc_(channels_last(conv_.weight_shape(), conv_.groups)),
        conv_desc_(describe(op_, conv_, plain_desc_)),
        packed_desc_(makes_weights() ? conv_desc_.diff_weights_desc(0) : conv_desc_.weights_desc(0)),
        reorder_desc_(engine(), makes_weights() ? packed_desc_ : plain_desc_, engine(),
                      makes_weights() ? plain_desc_ : packed_desc_, planned_scratchpad()) {}

  int64_t workspace_bytes() const override {
    return packed_bytes() +
           std::max(conv_desc_.scratchpad_desc().get_size(), reorder_desc_.scratchpad_desc().get_size());
  }

  void prepare() override {
    const auto unbound = [](const memory::desc& desc) { return memory(desc, engine(), DNNL_MEMORY_NONE); };
    x_ = unbound(channels_last(conv_.input_shape()));
    y_ = unbound(channels_last(conv_.output_shape()));
    plain_ = unbound(plain_desc_);
    packed_ = unbound(packed_desc_);
    conv_arguments_ = {
        {op_ == &kConvInputGradient ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC, x_},
        {op_ == &kConv ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST, y_},
        {makes_weights() ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS, packed_},
        {DNNL_ARG_SCRATCHPAD, unbound(conv_desc_.scratchpad_desc())},
    };
    reorder_arguments_ = {
        {DNNL_ARG_FROM, makes_weights() ? packed_ : plain_},
        {DNNL_ARG_TO, makes_weights() ? plain_ : packed_},
        {DNNL_ARG_SCRATCHPAD, unbound(reorder_desc_.scratchpad_desc())},
    };
    conv_primitive_ = dnnl::primitive(conv_desc_);
    reorder_primitive_ = dnnl::reorder(reorder_desc_);
    stream_ = dnnl::stream(engine());
  }

  void run(const Addresses& addresses) override {
    (op_ == &kConvInputGradient ? y_ : x_).set_data_handle(addresses.inputs[0]);
    (makes_weights() ? y_ : plain_).set_data_handle(addresses.inputs[1]);
    (makes_weights() ? plain_ : op_ == &kConv ? y_ : x_).set_data_handle(addresses.outputs[0]);
    packed_.set_data_handle(addresses.workspace);
    conv_arguments_[DNNL_ARG_SCRATCHPAD].set_data_handle(addresses.workspace + packed_bytes());
    reorder_arguments_[DNNL_ARG_SCRATCHPAD].set_data_handle(addresses.workspace + packed_bytes());

    if (!makes_weights()) reorder_primitive_.execute(stream_, reorder_arguments_);
    conv_primitive_.execute(stream_, conv_arguments_);
    if (makes_weights()) reorder_primitive_.execute(stream_, reorder_arguments_);
    stream_.wait();
  }

 private:
  bool makes_weights() const { return op_ == &kConvWeightGradient; }
  int64_t packed_bytes() const { return round_up(packed_desc_.get_size(), kAlignment); }

  const OpDef* op_;
  Convolution conv_;
  memory::desc plain_desc_;  // The weights as we keep them.
  dnnl::primitive_desc conv_desc_;
  memory::desc packed_desc_;  // The weights as the primitive wants them.
  dnnl::reorder::primitive_desc reorder_desc_;

  memory x_;
  memory y_;
  memory plain_;
  memory packed_;
  std::unordered_map<int, memory> conv_arguments_;
  std::unordered_map<int, memory> reorder_arguments_;
  dnnl::primitive conv_primitive_;
  dnnl::primitive reorder_primitive_;
  dnnl::stream stream_;
};

}  // namespace

KernelPtr make_onednn_conv(const Launch& launch) { return std::make_unique<OneDnnConv>(launch); }

}  // namespace traind::cpu
