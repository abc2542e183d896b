# Completion for fish.
END {
  print "function __" program "_is_at"
  print "    set -l found"
  print "    for word in (commandline -opc)[2..]"
  print "        contains -- \"$(string join ' ' -- $found $word)\" (string split -n '|' " quoted(all_paths()) ")"
  print "        and set -a found $word"
  print "    end"
  print "    test \"$found\" = \"$argv\""
  print "end"
  print "complete -c " program " -f"
  for (i = 1; i <= count; i++) {
    start = "complete -c " program
    if (kind[i] != "flag" || path[i] != "") start = start " -n " quoted("__" program "_is_at " path[i])
    if (kind[i] == "command") {
      print start " -a " name[i] " -d " quoted(text[i])
    } else if (kind[i] == "positional" && takes_path(i)) {
      print start " -F"
    } else if (is_flag_of(i, path[i])) {
      print start " -l " substr(long_name[i], 3) (takes_path(i) ? " -r -F" : placeholder[i] == "" ? "" : " -x") " -d " quoted(text[i])
    }
  }
}
