# The man page.
function roff(string) {
  return "\\&" replace(replace(replace(string, "\\", "\\e"), "-", "\\-"), "'", "\\(aq")
}

function text_of(wanted, command,    i, result) {
  for (i = 1; i <= count; i++) {
    if (kind[i] == wanted && path[i] == command) result = result (result == "" ? "" : " ") text[i]
  }
  return roff(result)
}

function print_parameters(command,    i) {
  for (i = 1; i <= count; i++) {
    if (path[i] == command && (kind[i] == "positional" || is_flag_of(i, command))) {
      print ".TP\n\\fB" roff(replace(name[i], ",", ", ")) "\\fR \\fI" roff(placeholder[i]) "\\fR\n" roff(text[i])
    }
  }
}

END {
  print ".TH " toupper(program) " " section " \"\" \"" version "\"\n.nh\n.ad l"
  about = text_of("about", "")
  sub(/\.$/, "", about)
  print ".SH NAME\n" replace(names, " ", ", ") " \\- " tolower(substr(about, 3, 1)) substr(about, 4)
  print ".SH SYNOPSIS\n" text_of("usage", "")
  print ".SH DESCRIPTION\n" text_of("about", "") "\n.PP\n" text_of("note", "")
  if (names ~ /statecachectl/) {
    print ".PP\n.B statecachectl\nis the same program with the sockets of the system's service, in /run/statecache."
  }
  print ".SH OPTIONS"
  print_parameters("")
  if (path_count > 1) print ".SH COMMANDS"
  for (p = 2; p <= path_count; p++) {
    print ".SS " text_of("usage", paths[p]) "\n" text_of("about", paths[p])
    print_parameters(paths[p])
  }
  print ".SH SEE ALSO\n.BR " (section == 1 ? "statecached (8)," : "statecache (1),")
  print "and the manual in share/doc/statecache/docs."
}
