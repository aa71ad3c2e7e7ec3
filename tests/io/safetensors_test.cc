#include <sys/resource.h>
#include <sys/stat.h>

#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "moe/io/safetensors_writer.h"
#include "tests/io/files.h"
#include "tests/kit/matchers.h"

namespace moe {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::IsNan;

fs::path FileWith(const std::string& content) {
  fs::path path = files::NewFolder() / "file";
  files::Write(path, content);
  return path;
}

absl::Status Open(const std::string& content) {
  return SafetensorsReader::Open(FileWith(content)).status();
}

std::vector<float> Decoded(const std::string& type, int count,
                           const std::string& data) {
  const std::string header = R"({"a":{"dtype":")" + type + R"(","shape":[)" +
                             std::to_string(count) + R"(],"data_offsets":[0,)" +
                             std::to_string(data.size()) + "]}}";
  return files::Values(FileWith(files::Framed(header, data)), "a");
}

TEST(Safetensors, KeepsTensorsAndMetadataAndAlignsEachTensor) {
  const std::vector<uint8_t> bytes = {1, 0, 255};
  const std::vector<float> floats = {1.5, -2, 0, 4, 5, 6};
  const std::vector<int64_t> scalar = {(int64_t{1} << 60) + 1};
  const std::vector<int32_t> none;
  SafetensorsWriter writer;
  writer.Add("bytes", {3}, bytes);
  writer.Add("floats", {2, 3}, floats);
  writer.Add("scalar", {}, scalar);
  writer.Add("none", {0, 4}, none);
  writer.SetMetadata("note", "\"é\"\n");
  const fs::path path = files::NewFolder() / "file";
  ASSERT_OK(writer.Write(path));

  const SafetensorsReader reader = SafetensorsReader::Open(path).value();
  EXPECT_EQ(reader.Metadata("note").value(), "\"é\"\n");
  EXPECT_EQ(reader.Get("floats")->Floats().value(), floats);
  EXPECT_EQ(reader.Get("scalar")->Integers().value(), scalar);
  EXPECT_THAT(reader.Get("bytes")->Integers().value(), ElementsAre(1, 0, 255));
  EXPECT_THAT(reader.Get("none")->shape, ElementsAre(0, 4));
  for (const auto& [name, tensor] : reader.tensors()) {
    EXPECT_EQ(tensor.offset % SizeOf(tensor.type), 0) << name;
  }
  EXPECT_REFUSED(reader.Get("other"), "has no tensor \"other\"");
  EXPECT_REFUSED(reader.Get("floats")->Integers(),
                 "is F32, but must hold integers");
  std::vector<float> part(2);
  EXPECT_REFUSED(reader.Get("floats")->ReadFloats(5, part), "has 6 elements");
}

TEST(Safetensors, DecodesNarrowFloats) {
  EXPECT_THAT(Decoded("BF16", 1, "\xC0\x3F"), ElementsAre(1.5));
  EXPECT_THAT(Decoded("F16", 1, "\x01\xBC"), ElementsAre(-1 - 0x1p-10F));
  EXPECT_THAT(Decoded("F8_E4M3", 4, "\x01\x38\xFE\x7F"),
              ElementsAre(0x1p-9F, 1, -448, IsNan()));
  EXPECT_THAT(Decoded("F8_E5M2", 2, "\x3C\xFB"), ElementsAre(1, -57344));
  EXPECT_THAT(Decoded("F8_E8M0", 3, "\x7F\x01\xFF"),
              ElementsAre(1, 0x1p-126F, IsNan()));
}

TEST(Safetensors, NamesEveryTruncation) {
  const std::string whole = files::Framed(
      R"({"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}} )", "abcd");
  EXPECT_OK(Open(whole));
  for (size_t length = 0; length < whole.size(); ++length) {
    EXPECT_REFUSED(Open(whole.substr(0, length)), "unfinished download")
        << length;
  }
}

TEST(Safetensors, NamesOtherKindsOfFile) {
  EXPECT_REFUSED(
      Open("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
      "Git LFS pointer");
  EXPECT_REFUSED(Open("GGUF and so forth"), "GGUF");
  EXPECT_REFUSED(Open(std::string(100, '\0')), "unfinished download");
  EXPECT_REFUSED(Open("<!DOCTYPE html>"), "not a safetensors file");
  const fs::path folder = files::NewFolder();
  EXPECT_REFUSED(SafetensorsReader::Open(folder), "a folder");
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_REFUSED(SafetensorsReader::Open(folder / "pipe"),
                 "not a regular file");
}

TEST(Safetensors, RefusesADamagedHeader) {
  const std::pair<std::string, std::string> cases[] = {
      {R"({"a":)", "damaged header"},
      {R"({"a":3})", "has no dtype"},
      {R"({"__metadata__":{"a":1}})", "is not a string"},
      {R"({"a":{"dtype":"U8","shape":[-4],"data_offsets":[0,4]}})",
       "shape is [-4]"},
      {R"({"a":{"dtype":"U8","shape":[4],"data_offsets":[4,0]}})",
       "data_offsets"},
      {R"({"a":{"dtype":"F32","shape":[4],"data_offsets":[0,4]}})",
       "does not fit F32 [4]"},
      {R"({"a":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}})",
       "does not fit"},
      {R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})",
       "2 bytes follow"},
      {R"({"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]},
           "b":{"dtype":"U8","shape":[2],"data_offsets":[2,4]}})",
       "\"b\" does not start"},
  };
  for (const auto& [header, message] : cases) {
    EXPECT_REFUSED(Open(files::Framed(header, "abcd")), message) << header;
  }
}

TEST(Safetensors, HasLimits) {
  EXPECT_REFUSED(Open(std::string("\x01\xE1\xF5\x05\0\0\0\0{}", 10)),
                 "100000001 bytes, but the format allows 100000000");
  std::string ones = "1";
  for (int i = 0; i < 64; ++i) ones += ",1";
  EXPECT_REFUSED(Open(files::Framed(R"({"a":{"dtype":"U8","shape":[)" + ones +
                                        R"(],"data_offsets":[0,1]}})",
                                    "x")),
                 "shape has over 64 numbers");
}

TEST(Safetensors, ListsATensorOfAnUnknownTypeButDoesNotReadIt) {
  const auto reader = SafetensorsReader::Open(FileWith(files::Framed(
      R"({"a":{"dtype":"F6_E2M3","shape":[4],"data_offsets":[0,3]}})", "abc")));
  ASSERT_OK(reader);
  EXPECT_REFUSED(reader->Get("a")->Floats(), "unsupported dtype");
}

TEST(Safetensors, WritesNothingIfTheDeclarationsAreWrong) {
  const std::vector<float> values(3);
  const fs::path folder = files::NewFolder();
  SafetensorsWriter writer;
  writer.Add("a", {4}, values);
  EXPECT_REFUSED(writer.Write(folder / "file"), "takes 16 bytes, but got 12");
  writer.Add("a", {3}, values);
  EXPECT_REFUSED(writer.Write(folder / "file"), "two tensors are named \"a\"");
  EXPECT_THAT(files::List(folder), ElementsAre());
}

TEST(OutputFile, AKillLeavesThePreviousFile) {
  const fs::path path = FileWith("old");
  const auto die = [&] {
    OutputFile file = OutputFile::Create(path).value();
    if (file.Write("new", 3).ok()) std::raise(SIGKILL);
  };
  EXPECT_EXIT(die(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(files::Read(path), "old");
}

TEST(OutputFile, AFailedWriteLeavesThePreviousFileAndNoOther) {
  const fs::path path = FileWith("old");
  const auto overflow = [&] {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{100, 100};
    setrlimit(RLIMIT_FSIZE, &limit);
    std::_Exit(WriteFile(path, std::string(1000, 'x')).ok() ? 0 : 1);
  };
  EXPECT_EXIT(overflow(), testing::ExitedWithCode(1), "");
  EXPECT_EQ(files::Read(path), "old");
  EXPECT_THAT(files::List(path.parent_path()), ElementsAre("file"));
}

TEST(OutputFile, WritesThroughALinkAndKeepsPermissions) {
  const fs::path path = FileWith("old");
  const fs::path link = path.parent_path() / "link";
  const fs::perms secret = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(path, secret);
  fs::create_symlink("file", link);
  ASSERT_OK(WriteFile(link, "new"));
  EXPECT_TRUE(fs::is_symlink(link));
  EXPECT_EQ(files::Read(path), "new");
  EXPECT_EQ(fs::status(path).permissions(), secret);
}

TEST(OutputFile, SaysBeforehandWhereItCannotWrite) {
  const fs::path folder = files::NewFolder();
  EXPECT_OK(CheckWritable(folder / "new"));
  EXPECT_REFUSED(CheckWritable(folder), "Is a directory");
  EXPECT_REFUSED(CheckWritable(folder / "absent/new"), "No such file");
  EXPECT_THAT(files::List(folder), ElementsAre());
}

}  // namespace
}  // namespace moe
