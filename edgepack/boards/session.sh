# Runs on the board for as long as edgepack uses it: holds the lock, owns the scratch directory $job, and
# cleans up however the session ends. POSIX sh. Given: $dir, $job, $holder, $silence,
# $leave_nothing.
# Exit statuses: 75, the board is busy (stdout says with whom); 76, $dir is not ours; 73, cannot write there.
trap '' HUP PIPE

marker=edgepack-directory-v1
[ -e "$dir" ] && leave_nothing=0
mkdir -p "$dir" && cd "$dir" || exit 73
tidy() {
    [ "$leave_nothing" = 1 ] && [ "$(ls -A)" = $marker ] && rm -f $marker && rmdir "$PWD"
}
trap tidy EXIT
if [ ! -e $marker ]; then
    # Another session may be making the marker at this moment.
    ls -A | grep -qvx -e lost+found -e $marker && [ ! -e $marker ] && exit 76
    true >>$marker || exit 73
fi

# A process id may be reused, above all after a restart; with its start time it names one process.
started() {
    read -r stat 2>/dev/null </proc/"$1"/stat || return
    set -- ${stat##*) }
    [ "$1" != Z ] && echo "${20}"
}

# The lock is a symbolic link, which is made and filled in one step: "PID START HOLDER".
mine="$$ $(started $$) $holder"
if [ -L lock ]; then
    read -r pid start other <<END
$(readlink lock)
END
    if [ "$(started "$pid")" = "$start" ]; then
        echo "$other"
        exit 75
    fi
fi
# The lock below covers the whole board, whatever the user and the directory. It writes nothing, and it
# keeps two sessions from both replacing a dead one's link.
if command -v flock >/dev/null; then
    exec 9</proc/cpuinfo
    flock -n 9 || exit 75
fi
if [ -n "$pid" ] && [ "$(readlink lock)" = "$pid $start $other" ]; then rm -f lock; fi
if ! ln -s "$mine" lock; then
    [ -L lock ] && exit 75
    exit 73
fi

# Empties a job first, so that no program can still start there, then ends the processes that we started.
end_job() {
    [ -d "$1" ] || return 0
    rm -f "$1"/*
    for process in /proc/[0-9]*; do
        [ "$process/cwd" -ef "$1" ] && grep -q "EDGEPACK_JOB=$1" "$process/environ" && kill -9 "${process#/proc/}"
    done 2>/dev/null
    rm -rf "$1"
}
trap 'end_job "$job"; [ "$(readlink lock)" = "$mine" ] && rm -f lock; tidy' EXIT
trap exit INT TERM

for abandoned in job-*; do end_job "$abandoned"; done
# A rollback has no job, so that it works on a full disk.
[ -z "$job" ] || mkdir "$job" || exit 73
echo ready

# The client sends a line every few seconds. The end of input, or silence, means that it is gone.
while timeout "$silence" sh -c 'read -r line' 9<&-; do :; done
