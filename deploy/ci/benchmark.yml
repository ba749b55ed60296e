# A GitHub Actions workflow: copy it to .github/workflows/. It needs a runner that reaches your devices,
# has `farm` on its PATH, and keeps FARM_HOME between jobs.
# A pull request's code runs on that runner and on the devices, so do not let strangers start it.
name: benchmark

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read
  pull-requests: write

jobs:
  benchmark:
    runs-on: self-hosted
    env:
      FARM_INVENTORY: lab.yaml
      LABEL: pr-${{ github.event.number }}
    steps:
      - uses: actions/checkout@v4
      - if: github.event_name == 'push'
        run: farm run suite.yaml --label main
      - if: github.event_name == 'pull_request'
        run: farm run suite.yaml --label "$LABEL" --against main --fail-on-regression 3
      - if: github.event_name == 'pull_request' && !cancelled()
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          farm report "$LABEL" -o comment.md
          gh pr comment ${{ github.event.number }} --body-file comment.md
