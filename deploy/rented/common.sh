# shellcheck shell=bash
# What start.sh and fetch.sh share. They run on your machine, with bash 3.2 (macOS) or later.

host=
folder=elastic-gpt
ssh_command=(ssh)

fail() {
    echo "error: $*" >&2
    exit 2
}

# Print the comment at the top of the calling script.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

# Take one of the options that both scripts have.
common_option() {
    case $1 in
    --dir) folder=$2 ;;
    --ssh-config) ssh_command+=(-F "$2") ;;
    *) fail "there is no option $1; see $0 --help" ;;
    esac
}

# ssh joins its arguments and gives them to a shell, so each is quoted for that shell.
quoted() {
    local word apostrophe="'\\''"
    for word; do printf "'%s' " "${word//\'/$apostrophe}"; done
}

# Run a command in the folder on the host.
remote() {
    "${ssh_command[@]}" -- "$host" "mkdir -p -- $(quoted "$folder") && cd -- $(quoted "$folder") && $(quoted "$@")"
}
