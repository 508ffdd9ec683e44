# Deploys this folder's recipes from git. Put it at the top of your repository, fill in the
# repository and the pools, and run: prefect deploy --all
pull:
  - prefect.deployments.steps.git_clone:
      repository: https://git.example.com/team/spirals.git

deployments:
  - name: nightly
    entrypoint: avgtasks.flows.average_checkpoints
    parameters:
      recipe: nightly.yaml  # a path in the repository
    tags: [avgtasks.model.spirals]  # the recipe's register.name, for `avgtasks trigger`
    schedules:
      - cron: "0 3 * * *"
    concurrency_limit: 1  # a slow run delays the next one, and does not race it
    work_pool:
      name: cpu

  # This one leaves fetching, averaging and scoring to the next, on the GPU pool.
  - name: soup
    entrypoint: avgtasks.flows.average_checkpoints
    parameters:
      recipe: sweep_soup.yaml
      gpu_deployment: average-checkpoints-gpu-job/soup
    tags: [avgtasks.model.spirals-soup]
    concurrency_limit: 1
    work_pool:
      name: cpu

  - name: soup
    entrypoint: avgtasks.flows.gpu_job
    work_pool:
      name: gpu
