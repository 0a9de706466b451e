#!/bin/sh
# A training script for a server: pgbench.sh BINDIR TRANSACTIONS
# It makes a new cluster, starts PostgreSQL on a socket of its own, drives it, and stops it.
set -eu
bin=$(realpath "$1")
work=$(mktemp -d)
as=
if [ "$(id -u)" = 0 ]; then # PostgreSQL refuses to run as root.
    chown nobody "$work"
    as="runuser -u nobody --"
fi
cd "$work"
trap '$as "$bin/pg_ctl" -D data -m fast stop > /dev/null; rm -rf "$work"' EXIT
$as "$bin/initdb" -D data --no-sync --auth=trust > /dev/null
$as "$bin/pg_ctl" -D data -l log -o "-k $work -h '' -F" start > /dev/null
$as "$bin/pgbench" -h "$work" -i -q postgres 2> /dev/null
$as "$bin/pgbench" -h "$work" -t "$2" postgres | grep processed
