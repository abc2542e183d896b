// Runs the real CLI on files in a temporary directory. Failures throw.
#pragma once

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "support/process.h"
#include "support/tensors.h"

namespace statecache::test {

using Json = nlohmann::json;
using Words = std::vector<std::string>;

Words operator+(Words left, const Words& right);

// The header's length, the header and the data, with no check of any.
std::string safetensors_file(std::string_view header, std::string_view data);
// Written and read without the CLI's own code. Tensors come back sorted by name.
std::string to_safetensors(const Tensors& tensors);
Tensors from_safetensors(const std::string& file);
Tensors by_name(Tensors tensors);

// The text of a manifest with those tensors and further top-level fields, each followed by a comma.
std::string manifest_text(std::string_view tensors, std::string_view fields = "");

// It exited with that status, printed nothing on standard output, and its error holds the text.
::testing::AssertionResult refused(const ProcessResult& result, int status, std::string_view text);

class CliFixture : public ::testing::Test {
 protected:
  std::string write(std::string_view name, std::string_view content) const;  // returns the path

  Words command_line(const Words& words) const { return Words{program_path("statecache")} + words; }
  ProcessResult cli(const Words& words) const { return run_program(command_line(words), process_); }
  // Adds --json, and expects that status and one object on one line.
  Json cli_json(const Words& words, int status = 0) const;

  TempDir dir_;
  ProcessOptions process_;
};

}  // namespace statecache::test
