// Saves a run again and again without ever losing a good checkpoint. A model
// that has become clearly worse goes to a spare file beside it, until it has
// recovered. If something else writes the file, the run takes another name.

#ifndef TOOLS_CLI_CHECKPOINT_KEEPER_H_
#define TOOLS_CLI_CHECKPOINT_KEEPER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "tools/cli/file_claim.h"
#include "tools/cli/train_session.h"

namespace moe::cli {

class CheckpointKeeper {
 public:
  // `path` is empty if there is no checkpoint to write. Refuses one that
  // another run is saving to.
  static absl::StatusOr<CheckpointKeeper> Create(const std::string& path);

  bool has_file() const { return file_ != nullptr; }

  // Notes that the file holds the session's model, whose loss that is.
  absl::Status Adopt(TrainSession& session, double held_out_loss);
  // With no file so far, it takes a new one in the current folder.
  absl::Status Save(TrainSession& session, double held_out_loss);

  // Where the last Save() went.
  const std::string& newest() const {
    return (spare_ ? spare_ : file_)->path();
  }
  // An error if that is the spare file.
  absl::Status CheckNotWorse() const;
  // For the end of a message, as "; FILE holds step 20".
  std::string Holdings() const;

 private:
  struct Losses {
    double training;
    double held_out;
  };

  std::unique_ptr<FileClaim> file_;
  std::unique_ptr<FileClaim> spare_;
  std::optional<int64_t> saved_step_;
  int64_t spare_step_ = 0;
  std::optional<Losses> best_;  // Of all that the file has held.
};

}  // namespace moe::cli

#endif  // TOOLS_CLI_CHECKPOINT_KEEPER_H_
