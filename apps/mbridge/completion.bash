# shellcheck shell=bash
# Completion for mbridge in bash, and in zsh after `autoload -U bashcompinit && bashcompinit`.

_mbridge() {
  local candidate program=$1
  [[ $program != \~/* ]] || program=$HOME/${program#*/}
  COMPREPLY=()
  while IFS= read -r candidate; do
    COMPREPLY+=("$candidate")
  done < <("$program" __complete "${COMP_WORDS[@]:1:$COMP_CWORD}" 2>/dev/null)
  # The program's candidates bring their own space, and files do not. zsh has no compopt.
  ((${#COMPREPLY[@]})) || compopt +o nospace 2>/dev/null || true
}

if [[ -n ${ZSH_VERSION-} ]]; then
  # bashcompinit's own fallback would end a folder without its slash, and offer no file after KEY=.
  _mbridge_or_files() { _bash_complete -o nospace -F _mbridge || { compset -P '*='; _files; }; }
  compdef _mbridge_or_files mbridge
else
  complete -o default -o nospace -F _mbridge mbridge
fi
