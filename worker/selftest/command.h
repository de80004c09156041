#pragma once

namespace traind::selftest {

// `traind-worker --selftest`, and its other modes that need no daemon. Returns the exit status. It forks, so it must
// come before any thread is started.
int run_command(int argc, char** argv);

}  // namespace traind::selftest
