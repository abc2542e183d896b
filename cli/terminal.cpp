#include "cli/terminal.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <string_view>

#include "protocol/address.h"

namespace statecache::cli {
namespace {

// The alternate screen, without a cursor or line wrap.
constexpr std::string_view kEnter = "\x1b[?1049h\x1b[?25l\x1b[?7l";
constexpr std::string_view kLeave = "\x1b[?7h\x1b[?25h\x1b[?1049l";
constexpr std::array kSignals = {SIGWINCH, SIGTSTP, SIGINT,  SIGTERM, SIGHUP, SIGQUIT, SIGPIPE, SIGALRM,
                                 SIGUSR1,  SIGUSR2, SIGABRT, SIGSEGV, SIGBUS, SIGFPE,  SIGILL};
// A signal that comes just before a poll is noticed after this long.
constexpr int64_t kMaxPollMs = 200;

// Global, since the signal handler needs them.
termios saved_modes;
bool has_keyboard = false;
volatile std::sig_atomic_t needs_redraw = 0;
std::array<struct sigaction, kSignals.size()> saved_actions;

bool write_all(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(STDOUT_FILENO, text.data(), text.size());
    if (written < 0 && errno != EINTR) {
      return false;
    }
    text.remove_prefix(static_cast<size_t>(std::max<ssize_t>(written, 0)));
  }
  return true;
}

void enter() {
  if (has_keyboard) {
    termios modes = saved_modes;
    modes.c_lflag &= ~static_cast<tcflag_t>(ICANON | ECHO);
    modes.c_cc[VMIN] = 1;
    modes.c_cc[VTIME] = 0;
    ::tcsetattr(STDIN_FILENO, TCSANOW, &modes);
  }
  write_all(kEnter);
}

void leave() {
  write_all(kLeave);
  if (has_keyboard) {
    ::tcsetattr(STDIN_FILENO, TCSANOW, &saved_modes);
  }
}

void on_signal(int number) {
  const int saved_errno = errno;
  needs_redraw = 1;
  if (number == SIGTSTP) {
    leave();
    ::raise(SIGSTOP);
    enter();
  } else if (number != SIGWINCH) {
    leave();
    std::signal(number, SIG_DFL);
    ::raise(number);
  }
  errno = saved_errno;
}

}  // namespace

bool is_terminal(std::FILE* stream) {
  return ::isatty(::fileno(stream)) == 1 && protocol::environment("TERM") != "dumb";
}

TerminalSize terminal_size() {
  winsize size{};
  if (::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col == 0 || size.ws_row == 0) {
    return {};
  }
  return {size.ws_col, size.ws_row};
}

Screen::Screen() {
  has_keyboard = ::tcgetattr(STDIN_FILENO, &saved_modes) == 0;
  struct sigaction action {};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) {
    ::sigaction(kSignals[i], nullptr, &saved_actions[i]);
    if (saved_actions[i].sa_handler != SIG_IGN) {
      ::sigaction(kSignals[i], &action, nullptr);
    }
  }
  enter();
}

Screen::~Screen() {
  leave();
  for (size_t i = 0; i < kSignals.size(); ++i) {
    ::sigaction(kSignals[i], &saved_actions[i], nullptr);
  }
}

bool Screen::draw(const std::vector<std::string>& lines) const {
  std::string frame = "\x1b[H";
  const size_t rows = terminal_size().rows;
  for (size_t row = 0; row < rows; ++row) {
    frame.append(row == 0 ? "\x1b[K" : "\r\n\x1b[K").append(row < lines.size() ? lines[row] : "");
  }
  return write_all(frame);
}

Screen::Event Screen::wait(std::chrono::steady_clock::time_point until) const {
  for (;;) {
    const int64_t left_ms =
        std::chrono::ceil<std::chrono::milliseconds>(until - std::chrono::steady_clock::now()).count();
    pollfd keyboard = {.fd = has_keyboard ? STDIN_FILENO : -1, .events = POLLIN};
    if (::poll(&keyboard, 1, static_cast<int>(std::clamp<int64_t>(left_ms, 0, kMaxPollMs))) > 0) {
      char key = 0;
      if (::read(STDIN_FILENO, &key, 1) != 1 || key == 'q' || key == 'Q') {
        return Event::Quit;
      }
    } else if (left_ms <= 0) {
      return Event::Time;
    }
    if (needs_redraw != 0) {
      needs_redraw = 0;
      return Event::Redraw;
    }
  }
}

}  // namespace statecache::cli
