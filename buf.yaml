version: v2
modules:
  - path: proto
    # Only the daemon and its workers speak these, and both come from one build.
    excludes: [proto/traind/internal]
lint:
  use: [STANDARD, COMMENTS]
  # As in Google's API conventions, which the REST routes follow, a call returns the resource itself: a Job, a Plan or
  # a Chunk. These two rules would wrap it in a message for each call.
  except: [RPC_REQUEST_RESPONSE_UNIQUE, RPC_RESPONSE_STANDARD_NAME]
