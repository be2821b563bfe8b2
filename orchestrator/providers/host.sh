# Nodes as processes on a machine that is simply there. Each has a folder of its own.
#
# Set above: action, prefix (absolute, or within the user's cache), name, slot and script.

case $prefix in
/*) ;;
*) prefix=${XDG_CACHE_HOME:-$HOME/.cache}/orchestrator/$prefix ;;
esac
folder=$prefix$name

# A process id may have been used again, so its command line is what counts.
is_running() {
    { read -r pid <"$1/pid"; } 2>/dev/null && grep -qsF "$1/node.sh" "/proc/$pid/cmdline"
}

list() {
    printf '\ncpus %s\n' "$(OMP_NUM_THREADS='' nproc)"
    for each in "$prefix"*; do
        { read -r slot <"$each/slot"; } 2>/dev/null || continue
        state=pending
        if [ -s "$each/pid" ]; then
            is_running "$each" && state=running || state=ended
        fi
        echo "node ${each#"$prefix"} $slot $state"
    done
}

start() {
    [ ! -d "$folder" ] || return 0
    mkdir -p "${folder%/*}" && mkdir -m 700 "$folder" || return
    echo "$slot" >"$folder/slot" && printf '%s\n' "$script" >"$folder/node.sh" || return
    setsid sh "$folder/node.sh" "$folder" </dev/null >"$folder/log" 2>&1 &
    while kill -0 $! 2>/dev/null && [ ! -s "$folder/pid" ]; do sleep 0.02; done
    rm -f "$folder/node.sh"
    [ -s "$folder/pid" ] || { cat "$folder/log" >&2 && return 1; }
}

stop() {
    if is_running "$folder"; then
        kill "$pid"
        while is_running "$folder"; do sleep 0.05; done
    fi
    rm -rf "$folder"
}

output() {
    tail -c 4000 "$folder/log"
}

"$action"
