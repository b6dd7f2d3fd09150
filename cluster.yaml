# A lab's machines as one Ray cluster: edit the lines marked EDIT, then run `ray up cluster.yaml`.
# docs/hardware.md lists the files that every machine must access, and explains how to run a study on them.
cluster_name: petreid
auth_mode: token

provider:
  type: local
  head_ip: HEAD_ADDRESS # EDIT
  worker_ips: [WORKER_ADDRESS] # EDIT: any number, or none

auth:
  ssh_user: USER # EDIT: it must log in without a password, to every machine
  ssh_private_key: ~/.ssh/id_ed25519 # EDIT: the head node gets a copy, so create a dedicated key

# Every machine needs the same petreid, with its environment activated in ~/.bashrc.
setup_commands:
  - petreid fetch

# `ray stop` terminates every Ray process of this user on the machine. These commands are tested with Ray's v1 autoscaler.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)"; RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --include-dashboard=false
    --disable-usage-stats --object-store-memory=200000000 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)"; ray start --address=$RAY_HEAD_IP:6379
    --disable-usage-stats --object-store-memory=200000000
