name: validate-model
description: Check that a model will load and compute the right thing on Apple silicon.
inputs:
  targets:
    description: Model folders or Hub ids, one a line.
    default: "."
  arguments:
    description: Further options, separated by spaces, such as --strict --runtime all.
    default: ""
  runtimes:
    description: Runtimes to check for, such as mlx-lm@0.28 mlx-lm.
    default: ""
  python:
    description: An interpreter or venv whose own runtime is run.
    default: ""
  oldest:
    description: With true, find the oldest release from which the model works.
    default: "false"
  extras:
    description: Extras to install, such as vlm.
    default: ""
  python-version:
    description: The Python to run it with.
    default: "3.12"
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - name: Install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/validate-model"
        "$RUNNER_TEMP/validate-model/bin/pip" install --quiet "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"
    - name: Validate
      shell: bash
      # Inputs reach the script as variables, so that none is read as shell code.
      env:
        TARGETS: ${{ inputs.targets }}
        ARGUMENTS: ${{ inputs.arguments }}
        RUNTIMES: ${{ inputs.runtimes }}
        PYTHON: ${{ inputs.python }}
        OLDEST: ${{ inputs.oldest }}
      run: |
        read -r -d '' -a words <<< "$ARGUMENTS" || true
        read -r -d '' -a runtimes <<< "$RUNTIMES" || true
        for runtime in "${runtimes[@]}"; do words+=("--runtime=$runtime"); done
        if [ -n "$PYTHON" ]; then words+=("--python=$PYTHON"); fi
        if [ "$OLDEST" = true ]; then words+=(--oldest); fi
        words+=(--format github --)
        while IFS= read -r target; do
          if [ -n "$target" ]; then words+=("$target"); fi
        done <<< "$TARGETS"
        "$RUNNER_TEMP/validate-model/bin/validate-model" "${words[@]}"
