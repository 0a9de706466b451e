"""Compare stock Debian files with their optimized copies: debian_programs.py WORK [NAME...]

A case is a file and two bash scripts: one trains, and the other is the test. The original and
each rewritten copy take turns in a directory that leads PATH or LD_LIBRARY_PATH. Last comes a copy
whose new code is all traps. The test must notice that one, which shows that it runs moved code.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile

INPUTS = Path(__file__).resolve().parent.parent / "samples/workloads/inputs"
LIB = "/usr/lib/x86_64-linux-gnu"
TIMEOUT = 120  # Seconds for one script.
PRELUDE = r"""
set -euo pipefail; ulimit -c 0
PY=/usr/lib/python3.11 TEXT=/usr/share/common-licenses
python_tests() {
    mkdir path && ln -s "$UNPACKED$PY/test" path
    PYTHONPATH=$PWD/path python3 -m test -v "$@" 2>&1 | grep -E '^test\w* \(.* \.\.\. (ok|skip)'
}
as_user() {
    if [ $UID = 0 ]; then setpriv --reuid=nobody --regid=nogroup --clear-groups "$@"; else "$@"; fi
}
new_database() {
    local home=/usr/lib/postgresql/15 root=$USED/../root  # It finds its files from its own path.
    rm -rf "$root" && mkdir -p "$root${home%/*}" && ln -s "$UNPACKED/usr/share" "$root/usr"
    cp -rl "$UNPACKED$home" "$root$home" && ln -f "$USED/postgres" "$root$home/bin"
    PATH=$root$home/bin:$PATH && as_user initdb -D data -A trust --no-sync >/dev/null
}
with_redis() {
    ln -sf redis-check-rdb "$USED/redis-server"
    redis-server --port 0 --unixsocket socket --enable-debug-command yes >log &
    until [ -S socket ]; do kill -0 $! && sleep 0.1 || return 1; done
    redis-cli -s socket && redis-cli -s socket shutdown nosave && wait $!
}
"""
LUA_TRAINING = "local t = {} for i = 1, 1e6 do t[i % 99] = i .. [[x]] end print(t[1])"
LUA_TEST = """
local text, words = io.read("*a"), setmetatable({}, {__call = function(t, i) return t[i] end})
for word in coroutine.wrap(function() text:gsub("%a+", function(w) words[#words + 1] = w end)
    table.sort(words) for i = 1, #words do coroutine.yield(words(i)) end end) do
    local ok, value = pcall(load(string.dump(load("return math.sqrt(...) / 3"))), #word)
    print(("%q %.5f"):format(word:upper(), value), pcall(error, word), load(word .. " ="))
end
collectgarbage()
"""


class Case(NamedTuple):
    file: str  # A pattern; a relative one is among the unpacked packages.
    train: str
    test: str


CASES = {
    "bash": Case(
        "/usr/bin/bash",
        "bash -c 'for ((i = 0; i < 50000; i++)); do s=${s: -20}$((i * i)); done; echo $s'",
        r"""
        for script in /usr/bin/{ldd,tzselect,zgrep}; do bash --pretty-print $script; done
        bash /usr/bin/ldd --help; bash /usr/bin/zgrep -c GNU $TEXT/GPL-3
        bash -c 'declare -A n; trap "echo trapped" USR1 EXIT; shopt -s extglob
            while read -ra words; do for w in "${words[@]}"; do
                [[ $w =~ ^([A-Z])[a-z]+$ && $w != @(The|A*) ]] && ((n[${w^^}]++))
            done; done <$0
            declare -p n; kill -USR1 $$; printf "%q %5.2f\n" {a..c}\ {1,2} 2>&1
            (: $((1 / 0))) 2>&1
            coproc cat; echo hi >&${COPROC[1]}; read -u $COPROC; echo $REPLY; help' $TEXT/GPL-3
        """,
    ),
    "busybox": Case(
        "bin/busybox",
        "busybox sort $PY/*.py | busybox gzip | busybox md5sum",
        r"""
        busybox sh -c 'for tool in bzip2 gzip lzop; do $tool <$0 | $tool -d | sha3sum; done
            awk "{ n[\$1]++ } END { for (w in n) print w, n[w] }" $0 | sort -k2n | uniq -c
            sed -E "s/(\w+) (\w+)/\2 \1/g" $0 | diff $0 - | tail -n +3; xxd $0; cal 2000
            echo "scale=200; 4*a(1)" | bc -l; factor 600851475143; find /usr/include/linux
            tar c $0 | tar tv' $TEXT/GPL-3
        """,
    ),
    "cmake": Case(
        "/usr/bin/cmake",
        "echo 'project(one C)' >CMakeLists.txt; cmake . >/dev/null; cat Makefile",
        r"""
        echo 'project(two CXX C)
            find_package(Threads)
            include(GNUInstallDirs)
            include(CTest)
            string(JSON kind ERROR_VARIABLE error TYPE "{]")
            math(EXPR sum "1 << 9 | 5" OUTPUT_FORMAT HEXADECIMAL)
            add_library(two SHARED $ENV{INPUTS}/eval.cpp)
            target_compile_definitions(two PUBLIC $<UPPER_CASE:a${sum}> "B=${error}")
            install(TARGETS two)' >CMakeLists.txt
        cmake -Wno-dev .; cat Makefile *.cmake CMakeFiles/two.dir/*.make; cmake --help-full
        cmake -E tar cJf all.txz Makefile; cmake -E tar tf all.txz; cmake -E capabilities
        """,
    ),
    "gawk": Case(
        "/usr/bin/gawk",
        "gawk '{ n[$1]++; sum += length } END { print length(n), sum }' $PY/*.py",
        r"""
        export AWKPATH=/usr/share/doc/gawk/examples/lib:/usr/share/doc/gawk/examples/prog
        for program in wordfreq dupword histsort anagram labels testbits; do
            gawk -f $program.awk $TEXT/*; gawk -o- -f $program.awk
        done
        gawk -M 'BEGIN { PREC = 400; printf "%.99f %d\n", atan2(0, -1), 3 ^ 300 }'
        gawk '{ print gensub(/(\w+) (\w+)/, "\\2 \\1", "g"), patsplit($0, a, /[aeiou]+/) }' $TEXT/*
        """,
    ),
    "gdb": Case(
        "/usr/bin/gdb",
        "gdb -nx -batch -ex 'info functions ^rl_' -ex 'disassemble main' /usr/bin/bash",
        r"""
        g++ -g $INPUTS/../drivers/throw.cpp -o app
        printf '%s\n' 'catch throw' run bt up 'info locals' 'print missing' 'print 1 / 0' \
            'ptype std::string' 'info types ^std::vec' 'python print(gdb.selected_frame().name())' \
            'disassemble /s' stepi 'info symbol $pc' kill | gdb -nx -q --args app 1 2>&1 |
            sed -E 's/(process|0x7ff)[ 0-9a-f]+//g'
        """,
    ),
    "git": Case(
        "/usr/bin/git",
        "git init -qb main; cp $PY/*.py .; git add .; git commit -qm one; git grep -c import",
        r"""
        git init -qb main; cp -r /usr/include/linux/net* .; git add .; git commit -qm one
        git switch -qc side; sed -i s/struct/union/ net*.h; git mv netfilter f; git commit -qam two
        git switch -q main; sed -i '$a end' netlink.h; git commit -qam three; git rebase -q side
        git log -p -M --graph --stat --word-diff --histogram; git blame netlink.h; git gc -q
        git fsck; git archive --format=zip HEAD | cksum; git fast-export --all | git fast-import
        git bundle create -q all --all; git clone -q all copy; git -C copy format-patch -2 --stdout
        """,
    ),
    "lua": Case(
        "/usr/bin/lua5.4",
        f"lua5.4 -e '{LUA_TRAINING}'",
        f"lua5.4 -e '{LUA_TEST}' <$TEXT/GPL-3",
    ),
    "luajit": Case(
        "/usr/bin/luajit",
        f"luajit -e '{LUA_TRAINING}'",
        f"for jit in on off; do luajit -j$jit -e '{LUA_TEST}' <$TEXT/GPL-3; done",
    ),
    "mold": Case(
        "/usr/bin/mold",
        "ln -s mold $USED/ld; echo 'int main() {}' | gcc -B$USED -xc - -static; cksum a.out",
        r"""
        ln -s mold $USED/ld; g++ -c -g -fPIC -ffunction-sections $INPUTS/../drivers/throw.cpp
        for flags in -shared -static-pie -Wl,--icf=all,--gc-sections,--gdb-index -no-pie; do
            g++ -B$USED throw.o $flags; cksum a.out
        done
        mold -r throw.o -o part.o; cksum part.o; mold throw.o 2>&1 | sort || true
        """,
    ),
    "php": Case(
        "/usr/bin/php8.2",
        "php8.2 -n -r 'for ($i = 0; $i < 1e6; $i++) $a[$i % 99] = md5($i); echo $a[1];'",
        r"""
        php8.2 -n --re standard; echo '<?php
        function words($t) { foreach (preg_split("/\W+/", $t) as $i => $w) yield $i => $w; }
        enum Size: int { case Short = 0; case Long = 1; }
        $n = array_count_values(iterator_to_array(words(file_get_contents($argv[1])))); arsort($n);
        foreach ($n as $w => $count) try {
            echo Size::from(intdiv(strlen($w), 5))->name, metaphone($w), 7 % ($count - 1), "\n";
        } catch (ValueError | DivisionByZeroError $e) { echo $e->getMessage(); } finally { echo 1; }
        $f = new Fiber(fn($x) => print Fiber::suspend($x * 2)); $f->resume($f->start(4));
        foreach (hash_algos() as $name) echo hash($name, json_encode(unserialize(serialize($n))));
        var_dump(date_create("last friday of feb 2000"), gzinflate(gzdeflate("abc")));' >test.php
        php8.2 -n test.php $TEXT/GPL-3; php8.2 -n -s test.php
        php8.2 -n -dzend_extension=opcache -dopcache.{enable_cli=1,jit_buffer_size=9M,jit=1205} \
            test.php $TEXT/GPL-2
        """,
    ),
    "postgres": Case(
        "usr/lib/postgresql/15/bin/postgres",
        "new_database; ls data/base/1",
        r"""
        new_database; as_user postgres --single -D data -c jit=off -c log_line_prefix= postgres \
            2>&1 <<'END' | grep -v LOG:
        create table t as select i, md5(i::text) m, i % 97 g from generate_series(1, 30000) i
        create index on t using hash (m); create index on t using gin (to_tsvector('english', m))
        vacuum analyze t
        select g, sum(i::numeric ^ 3), rank() over (order by max(m)) from t group by rollup (g)
        select jsonb_agg(a), count(*) from t a join t b using (m) where a.m ~ '^(.)\1{2}'
        with recursive f(n, x) as (select 1, 1.0 union select n + 1, x * n from f) table f limit 50
        do $$ begin perform 1 / 0; exception when others then raise warning '%', sqlerrm; end $$
        update t set m = i / (i - 20000)
        select pg_get_viewdef(oid) from pg_class where relkind = 'v' order by relname
END
        """,
    ),
    "redis": Case(
        "/usr/bin/redis-check-rdb",  # The server, under another name.
        "seq 5000 | sed 's/.*/set k& &\\nget k&/' | with_redis",
        r"""
        { seq 2000 | sed 's/.*/zadd z & m&\nhset h f& &\nrpush l &\npfadd p &\nxadd s &-1 a b/'
        printf '%s\n' 'zrange z 5 900 byscore rev' 'sort l desc' 'pfcount p' 'xrange s - +' multi \
            'incr l' 'geoadd g 13 38 a 15 37 b' 'geodist g a b' exec 'debug reload' 'debug digest' \
            'eval "return cjson.encode({pcall(error, 1), redis.call([[llen]], [[l]])})" 0'
        } | with_redis
        """,
    ),
    "ripgrep": Case(
        "/usr/bin/rg",
        "rg -j1 -c 'def \\w+' $PY/*.py",
        r"""
        for flags in -iw -U -P -C2 --vimgrep '-or$1' --color=always -Elatin1 -tc -v; do
            rg --sort path $flags '(str\p{Ll}+)\s+[a-f]\w*' /usr/include/linux | cksum
        done
        rg 'int|long' /usr/include | sort | cksum; rg --type-list; rg --help; rg '(' 2>&1 || true
        """,
    ),
    "libavcodec": Case(
        f"{LIB}/libavcodec.so.59",
        "ffmpeg -v error -f lavfi -i testsrc=d=1 -f lavfi -i sine=d=1 -c:v mpeg4 -f framecrc -",
        r"""
        for codecs in mpeg4:aac libx264:flac ffv1:ac3 mjpeg:mp2 libvpx-vp9:alac prores:libopus; do
            for cpu in "" "-cpuflags 0"; do
                ffmpeg -v error $cpu -y -f lavfi -i testsrc2=d=0.3 -f lavfi -i sine=d=1:r=48000 \
                    -c:v ${codecs%:*} -c:a ${codecs#*:} -threads 1 test.mkv
                ffmpeg -v error $cpu -threads 2 -i test.mkv -f framecrc -
            done
        done
        """,
    ),
    "libc": Case(
        f"{LIB}/libc.so.6",
        "sort $PY/*.py | sed -E 's/[a-z]+_/x/' | gawk '{ printf \"%s %g\\n\", $1, NR / 7 }'",
        "python_tests test_{time,strftime,locale,float,thread,mmap,glob,os,pwd}",
    ),
    "libclang-cpp": Case(
        f"{LIB}/libclang-cpp.so.22.1",
        "clang++-22 -S -o - $INPUTS/../drivers/throw.cpp",
        r"""
        clang++-22 -std=c++20 -g -S -emit-llvm -o - $INPUTS/eval.cpp
        clang-22 -Weverything -O2 -S -o - $INPUTS/../../records.c 2>&1
        clang-22 -xc -fsyntax-only $INPUTS/eval.sql 2>&1 || true
        """,
    ),
    "libcrypto": Case(
        f"{LIB}/libcrypto.so.3",
        "openssl sha256 $PY/*.py; openssl genrsa 2048 | openssl rsa -check -noout",
        r"""
        python_tests test_hashlib test_hmac
        for cipher in aes-128-cbc aes-256-ctr chacha20 camellia-128-ofb des3 sm4; do
            openssl enc -$cipher -pbkdf2 -nosalt -k key -in $TEXT/GPL-3 | openssl sha3-256
        done
        for kind in rsa ed25519 ed448 'ec -pkeyopt group:P-256' 'ec -pkeyopt group:P-521'; do
            openssl req -x509 -newkey $kind -nodes -subj /CN=a -keyout key -out cert
            openssl verify -check_ss_sig -CAfile cert cert
        done
        """,
    ),
    "libglib": Case(
        f".{LIB}/libglib-2.0.so.0",
        "$UNPACKED/usr/libexec/installed-tests/glib/hash | grep ^ok",
        r"""
        for name in array-test base64 checksum date error gvariant keyfile markup-parse regex \
            strfuncs string tree unicode uri; do
            cd $UNPACKED/usr/libexec/installed-tests/glib; ./$name | grep ^ok | cut -d: -f1
        done
        """,
    ),
    "libjq": Case(
        f"{LIB}/libjq.so.1",
        "jq -n '[range(50000) | {a: ., b: tostring}] | map(.a) | add'",
        r"""
        jq -Rs '[splits("\\W+")] | group_by(ascii_downcase) | map({(.[0]): length}) | add
            | ., (tojson | fromjson | [paths] | length), (to_entries | sort_by(-.value)[:9][]
            | try (.key | tonumber) catch ., @base64, (.value * 1e7 | todate))' $TEXT/Artistic
        """,
    ),
    "liblzma": Case(
        f"{LIB}/liblzma.so.5",
        "xz -1 <$PY/typing.py | xz -d",
        "python_tests test_lzma; xz -e -T2 --block-size=50k </usr/bin/sed | xz -d | cksum",
    ),
    "libm": Case(
        f"{LIB}/libm.so.6",
        "gawk 'BEGIN { for (i = 1; i < 1e4; i++) print sin(i), log(i), exp(1 / i), i ^ 0.3 }'",
        "python_tests test_math test_cmath",
    ),
    "libruby": Case(
        f"{LIB}/libruby-3.1.so.3.1",
        "ruby -e 'p (1..200_000).map { |i| i.to_s.reverse }.sort.uniq.size'",
        r"""
        ruby -rjson -ryaml -rripper -rrdoc -rset -rcontinuation -e 'text = File.read(ARGV[0])
            puts text.scan(/\p{L}+/).tally.to_yaml, 7**999, 2r / 3, text.encode("UTF-16").sum
            source = File.read($".grep(/\/set.rb/)[0]); puts Ripper.sexp(source).to_json
            puts RDoc::Markdown.parse(text[0, 5000]).accept(RDoc::Markup::ToRdoc.new)
            e = (1..).lazy.select(&:odd?); p e.next, e.next, callcc { _1.call(3) }; GC.compact
            p 4.times.map { |i| Thread.new { 9 / i rescue $! } }.map(&:value)
            def deep = deep; begin deep; rescue SystemStackError; p $!; end' $TEXT/GPL-3
        """,
    ),
    "librustc_driver": Case(
        f"{LIB}/librustc_driver-*.so",
        "echo 'fn main() { println!(\"{}\", 1) }' | rustc --sysroot /usr --emit=asm -o a -; cat a",
        r"""
        echo '#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)] enum E { A(u8), B { s: String } }
        const fn f(n: u8) -> u8 { if n < 2 { 1 } else { n * f(n - 1) } } const N: u8 = f(5);
        async fn unused<T: Into<E>>(t: T) -> E { async { t.into() }.await }
        fn main() { let all = [E::B { s: "b".into() }, E::A(N)];
            println!("{:#?}", all.iter().collect::<std::collections::BTreeSet<_>>()) }' >app.rs
        rustc --sysroot /usr --edition 2021 -O -g --emit=mir,llvm-ir,link app.rs 2>&1
        cat app.mir app.ll; ./app
        echo 'fn main() { let a = vec![1]; drop(a); match a[0] { 1 => () } }' |
            rustc --sysroot /usr - 2>&1 || echo $?
        """,
    ),
    "libstdc++": Case(
        f"{LIB}/libstdc++.so.6",
        "cmake --help-full; gdb -nx -batch -ex 'print missing' -ex 'print 1'",
        r"""
        for name in eh_{cancel,cleanup,cold_catch} member_pointers; do
            g++ -O2 -pthread $INPUTS/../../../tests/hazards/$name.cpp; ./a.out eval
        done
        ld.gold -shared --whole-archive $(g++ -print-file-name=libsupc++.a) -M; cksum a.out
        """,
    ),
    "libtcl": Case(
        f"{LIB}/libtcl8.6.so",
        "echo 'for {set i 0} {$i < 200000} {incr i} {incr n($i) $i}; puts $n(9)' | tclsh",
        r"""
        echo 'foreach w [regexp -all -inline {\w+} [read stdin]] {dict incr n [string tolower $w]}
            puts [lsort -stride 2 -dictionary $n]; puts [expr {7 ** 500 / 3}]
            oo::class create A {method m x {try {expr {1 / $x}} on error e {return $e}}}
            coroutine c apply {{} {while 1 {yield [[A new] m [incr i]]}}}; puts [c][[A new] m 0]
            puts [clock format [clock scan "2000-02-29 + 1 year"]][zlib crc32 [zlib deflate $n]]
            after 1 {set done 1}; vwait done' >test.tcl; tclsh test.tcl <$TEXT/GPL-3
        """,
    ),
}


class Failure(Exception):
    """A case did not pass."""


def bolt(*arguments: str | Path) -> None:
    done = subprocess.run(["bolt", "-q", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise Failure(done.stderr.strip())


def run(script: str, file: Path, name: str, label: str) -> tuple[int, bytes]:
    """The script's status and stdout with `file` installed as `name`. Paths never vary."""
    work = file.parent
    used, scratch = work / "usr/bin", work / "scratch"
    for directory in (used, scratch):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
    scratch.chmod(0o777)
    shutil.copy(file, used / name)
    environment = {"PATH": f"{used}:/usr/bin:/bin", "LD_LIBRARY_PATH": used, "USED": used}
    environment |= {"HOME": scratch, "INPUTS": INPUTS, "UNPACKED": work.parent / "unpacked"}
    environment |= {"LC_ALL": "C.UTF-8", "TZ": "UTC", "EMAIL": "a@example.org"}
    for role in ("AUTHOR", "COMMITTER"):
        environment |= {f"GIT_{role}_NAME": "A", f"GIT_{role}_DATE": "2000-01-01T00:00Z"}
    stdout = work / f"{label}.stdout"
    with stdout.open("wb") as out, stdout.with_suffix(".stderr").open("wb") as errors:
        process = subprocess.Popen(
            ["/bin/bash", "-c", PRELUDE + script],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=errors,
            cwd=scratch,
            env=environment,
            start_new_session=True,
        )
    try:
        return process.wait(TIMEOUT), stdout.read_bytes()
    except subprocess.TimeoutExpired:
        raise Failure(f"{label} did not end") from None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def fill_with_traps(optimized: Path, output: Path) -> None:
    shutil.copy(optimized, output)
    with output.open("r+b") as file:
        code = [s for s in ELFFile(file).iter_segments("PT_LOAD") if s["p_flags"] & P_FLAGS.PF_X]
        file.seek(code[-1]["p_offset"])
        file.write(b"\xcc" * code[-1]["p_filesz"])


def check(case: Case, work: Path) -> str:
    source = next(Path("/").glob(str(work.parent / "unpacked" / case.file).lstrip("/")))
    original, instrumented, optimized, trapped, counts, stats = (
        work / name for name in ("original", "instrumented", "optimized", "traps", "counts", "json")
    )
    shutil.rmtree(work, ignore_errors=True)
    (work / "usr").mkdir(parents=True)
    (work / "usr/share").symlink_to("/usr/share")  # Some programs look for data from their path.
    shutil.copy(source, original)
    counts.touch()
    counts.chmod(0o666)  # PostgreSQL does not run as root.

    def compare(step: str, script: str, rewritten: Path) -> tuple[int, bytes]:
        expected = run(script, original, source.name, f"{step}-original")
        if expected[0] or not expected[1]:
            raise Failure(f"the {step} script fails on the original")
        if run(script, rewritten, source.name, f"{step}-{rewritten.name}") != expected:
            raise Failure(f"the {rewritten.name} file behaves differently")
        return expected

    bolt(original, "-instrument", "-instrumentation-file", counts, "-o", instrumented)
    compare("training", case.train, instrumented)
    bolt(original, "-data", counts, "-o", optimized, "-stats-json", stats)
    expected = compare("test", case.test, optimized)
    fill_with_traps(optimized, trapped)
    if run(case.test, trapped, source.name, "test-traps") == expected:
        raise Failure("the test runs no moved code")
    result, lines = json.loads(stats.read_text()), expected[1].count(b"\n")
    return (
        f"{result['functions_moved']:6,} functions moved, {result['coverage']:6.1%} of the profile,"
        f" {lines:7,} lines the same"
    )


def main() -> None:
    work, names, failures = Path(sys.argv[1]), sys.argv[2:] or list(CASES), 0
    if unknown := set(names) - CASES.keys():
        sys.exit(f"no such case: {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    for name in names:
        start = time.monotonic()
        try:
            outcome = check(CASES[name], work / name)
        except Failure as failure:
            outcome, failures = f"FAILED: {failure}; see {work / name}", failures + 1
        print(f"{name:16}{outcome} ({time.monotonic() - start:.0f} s)", flush=True)
    print(f"{len(names) - failures} of {len(names)} behave the same")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
