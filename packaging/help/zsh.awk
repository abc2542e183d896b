# Completion for zsh.
function escaped(string) {
  return replace(replace(replace(replace(string, "\\", "\\\\"), "[", "\\["), "]", "\\]"), ":", "\\:")
}

END {
  print "#compdef " names
  print "local word command="
  print "local -a flags commands rest"
  print "for word in \"${(@)words[2,CURRENT - 1]}\"; do"
  print "  word=\"${command:+$command }$word\""
  print "  [[ " quoted(all_paths()) " == *\"|$word|\"* ]] && command=$word"
  print "done"
  print "case $command in"
  for (p = 1; p <= path_count; p++) {
    print "  " quoted(paths[p]) ")"
    for (i = 1; i <= count; i++) {
      if (kind[i] == "command" && path[i] == paths[p]) print "    commands+=(" quoted(name[i] ":" text[i]) ")"
      if (!is_flag_of(i, paths[p])) continue
      value = placeholder[i] == "" ? "" : ":" escaped(placeholder[i]) ":" (takes_path(i) ? "_files" : " ")
      print "    flags+=(" quoted(long_name[i] (value == "" ? "" : "=") "[" escaped(text[i]) "]" value) ")"
    }
    print "    rest=('*:argument:" (has_path_argument(paths[p]) ? "_files" : "()") "') ;;"
  }
  print "esac"
  print "(($#commands)) && rest=('*:command:{_describe command commands}')"
  print "_arguments $flags $rest"
}
