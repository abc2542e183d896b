// generate_help OUT_DIR writes the man pages and shell completions from the tables that the programs parse
// their arguments with. The build runs it, and it isn't installed.
#include <fmt/format.h>

#include <exception>
#include <filesystem>
#include <fstream>

#include "cli/command_line.h"
#include "daemon/config/command_line.h"
#include "packaging/help/formats.h"

namespace statecache::help {
namespace {

namespace fs = std::filesystem;

// The parser adds these to each program, so they are in no table.
std::vector<Parameter> built_in_flags() {
  return {{.name = "--help", .help = "Print this help message and exit", .short_name = "-h"},
          {.name = "--version", .help = "Print the version and exit"}};
}

void add_parameters(const std::vector<cli::Parameter>& parameters, Command& command) {
  for (const cli::Parameter& parameter : parameters) {
    (parameter.name.starts_with('-') ? command.flags : command.positionals)
        .push_back(
            {std::string(parameter.name), std::string(parameter.placeholder), cli::help_of(parameter)});
  }
}

Program describe_cli() {
  Program program = {
      .name = "statecache",
      .man_section = 1,
      .notes = std::string(cli::kProgramNotes),
      .see_also = "statecached (8)",
      .aliases = {{"statecachectl",
                   "is the same program with the sockets of the system's service, in /run/statecache."}},
      .root = {.summary = std::string(cli::kProgramSummary), .flags = built_in_flags()}};
  add_parameters(cli::global_flags(), program.root);
  for (const cli::Command& command : cli::commands()) {
    program.commands.push_back({std::string(command.name), std::string(command.summary)});
    add_parameters(command.parameters, program.commands.back());
  }
  return program;
}

Program describe_daemon() {
  Program program = {.name = "statecached",
                     .man_section = 8,
                     .notes = std::string(daemon::kProgramNotes),
                     .see_also = "statecache (1)",
                     .root = {.summary = std::string(daemon::kProgramSummary), .flags = built_in_flags()}};
  for (const daemon::Flag& flag : daemon::flags()) {
    if (!flag.heading.empty()) {
      program.root.flags.push_back({flag.name, std::string(flag.placeholder), std::string(flag.help)});
    }
  }
  return program;
}

void write_file(const fs::path& path, std::string_view content) {
  fs::create_directories(path.parent_path());
  std::ofstream file(path);
  file << content;
  file.close();
  if (!file) {
    throw std::runtime_error("can't write " + path.string());
  }
}

void write_files(const Program& program, const fs::path& share) {
  const fs::path bash = share / "bash-completion/completions";
  const fs::path fish = share / "fish/vendor_completions.d";
  const auto page_of = [&](const std::string& name) {
    return fmt::format("man{0}/{1}.{0}", program.man_section, name);
  };
  write_file(bash / program.name, bash_completion(program));
  write_file(share / "zsh/site-functions" / ("_" + program.name), zsh_completion(program));
  write_file(fish / (program.name + ".fish"), fish_completion(program));
  // bash, fish and man look for a file under the name that was typed. zsh reads the names from #compdef.
  for (const Alias& alias : program.aliases) {
    fs::remove(bash / alias.name);
    fs::create_symlink(program.name, bash / alias.name);
    write_file(fish / (alias.name + ".fish"),
               fmt::format("complete -c {} --wraps {}\n", alias.name, program.name));
    write_file(share / "man" / page_of(alias.name), fmt::format(".so {}\n", page_of(program.name)));
  }
  write_file(share / "man" / page_of(program.name), man_page(program, STATECACHE_VERSION));
}

}  // namespace
}  // namespace statecache::help

int main(int argc, char** argv) {
  using namespace statecache::help;
  try {
    if (argc != 2) {
      throw std::runtime_error("expected one argument, the directory to write into");
    }
    write_files(describe_cli(), argv[1]);
    write_files(describe_daemon(), argv[1]);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "generate_help: %s\n", error.what());
    return 1;
  }
}
