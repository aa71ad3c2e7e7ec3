// Ranks whose transport is a Python object: moekit.torch._ranks.Transport.

#include <cstddef>
#include <cstdint>

#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "moe/io/stored_layer.h"
#include "nanobind/stl/shared_ptr.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/vector.h"
#include "python/binding/layer.h"

namespace moe::python {
namespace {

class PythonTransport final : public Transport {
 public:
  explicit PythonTransport(nb::object transport)
      : rank_(nb::cast<int>(transport.attr("rank"))),
        ranks_(nb::cast<int>(transport.attr("ranks"))),
        takes_device_memory_(nb::cast<bool>(transport.attr("takes_cuda"))),
        transport_(std::move(transport)) {}

  ~PythonTransport() override {
    const nb::gil_scoped_acquire lock;
    transport_.reset();
  }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }
  bool takes_device_memory() const override { return takes_device_memory_; }

  absl::Status ExchangeCounts(std::span<const int64_t> sent,
                              std::span<int64_t> received) override {
    const std::vector<int64_t> one_each(ranks_, 1);
    return AllToAll({sent.data(), one_each, received.data(), one_each,
                     static_cast<int64_t>(sent.size_bytes()) / ranks_});
  }

  absl::Status AllToAll(const Parcel& parcel) override {
    const auto items = [&](const void* data, std::span<const int64_t> counts) {
      const int64_t count = std::reduce(counts.begin(), counts.end());
      return View(data, count * parcel.item_bytes, parcel.on_device);
    };
    const auto list = [](std::span<const int64_t> counts) {
      return std::vector(counts.begin(), counts.end());
    };
    return InPython([&] {
      transport_.attr("all_to_all")(
          items(parcel.sent, parcel.sent_counts), list(parcel.sent_counts),
          items(parcel.received, parcel.received_counts),
          list(parcel.received_counts), parcel.item_bytes);
    });
  }

  absl::Status AllReduce(const Numbers& numbers) override {
    constexpr const char* kTypes[] = {"float32", "float64", "int64"};
    return InPython([&] {
      transport_.attr("all_reduce")(
          View(numbers.data, numbers.bytes(), numbers.on_device),
          kTypes[numbers.type]);
    });
  }

 private:
  nb::object View(const void* data, int64_t bytes, bool on_device) const {
    // PyTorch cannot wrap a null pointer.
    void* address = bytes == 0 && !on_device ? const_cast<int*>(&rank_)
                                             : const_cast<void*>(data);
    const int device =
        on_device ? nb::cast<int>(transport_.attr("cuda_index")()) : 0;
    return nb::cast(nb::ndarray<>(address, {static_cast<size_t>(bytes)},
                                  nb::handle(), {}, nb::dtype<uint8_t>(),
                                  on_device ? nb::device::cuda::value
                                            : nb::device::cpu::value,
                                  device),
                    nb::rv_policy::reference);
  }

  template <typename Body>
  static absl::Status InPython(const Body& body) {
    const nb::gil_scoped_acquire lock;
    try {
      body();
      return absl::OkStatus();
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) RaiseAtNextCheck(error);
      return absl::UnavailableError(nb::repr(error.value()).c_str());
    }
  }

  int rank_;
  int ranks_;
  bool takes_device_memory_;
  nb::object transport_;
};

}  // namespace

void BindRanks(nb::module_& module, nb::class_<Layer>& layer) {
  nb::class_<Ranks>(module, "Ranks")
      .def("__init__",
           [](Ranks* self, nb::object transport) {
             new (self)
                 Ranks(std::make_unique<PythonTransport>(std::move(transport)));
           })
      .def("report",
           [](Ranks& self, const std::string& message) {
             self.Report(absl::InvalidArgumentError(message)).IgnoreError();
           })
      .def("collect", [](Ranks& self, const std::string& purpose,
                         const std::string& text) {
        return Take(self.Collect({purpose}, text));
      });
  nb::class_<Parallelism>(module, "Parallelism")
      .def("__init__", [](Parallelism* self, std::shared_ptr<Ranks> ranks,
                          std::vector<int64_t> load, bool each_row) {
        new (self) Parallelism{std::move(ranks), std::move(load),
                               each_row ? Combine::kRows : Combine::kSums};
      });
  layer
      .def("part",
           [](Layer& self, const Parallelism& parallelism) {
             const Call call(self, Call::kRead);
             return Layer(Take(StoredLayer::Of(call.layer())
                                   .Load(call.layer().config(), parallelism)));
           })
      .def("divided",
           [](const Layer& self) {
             std::vector<std::string> names;
             for (const ParameterSpec& spec :
                  self.layer().parameters().Specs()) {
               if (!spec.held.empty()) names.push_back(spec.name);
             }
             return names;
           })
      .def("experts_of", [](const Layer& self, int rank) {
        const auto held = self.layer().partition()->placement.ExpertsOf(rank);
        return std::vector(held.begin(), held.end());
      });
}

}  // namespace moe::python
