"""The classes and parameters whose conversions are known to be exact. A model with any other is left to Python.

A parameter that is only named either shapes nothing but the fit, or is followed by its converter whatever its value.
"""

from collections.abc import Container, Mapping

from repo_builder.interfaces import NotApplicable
from repo_builder.sources.estimators import boosters, parts
from repo_builder.sources.estimators.parts import Step

Limits = Mapping[str, Container[object]]

_ANYWHERE = "random_state n_jobs verbose warm_start copy copy_X"
_TREE = """criterion splitter max_depth min_samples_split min_samples_leaf min_weight_fraction_leaf max_features
    max_leaf_nodes min_impurity_decrease class_weight ccp_alpha monotonic_cst"""
_STOPPING = "max_iter tol early_stopping validation_fraction n_iter_no_change"
_SGD = f"{_STOPPING} fit_intercept shuffle penalty alpha l1_ratio epsilon learning_rate eta0 power_t average C"
_LASSO = "alpha alphas n_alphas l1_ratio eps fit_intercept precompute max_iter tol cv positive selection"
_LOGISTIC = "penalty dual tol fit_intercept intercept_scaling class_weight solver max_iter"
_SVM = "C nu degree gamma coef0 shrinking tol cache_size max_iter"
_KERNELS = {"kernel": ("linear", "poly", "rbf", "sigmoid")}
_PERCEPTRON = f"""{_STOPPING} hidden_layer_sizes solver alpha batch_size learning_rate learning_rate_init power_t
    shuffle momentum nesterovs_momentum beta_1 beta_2 epsilon max_fun"""
_ACTIVATIONS = {"activation": ("identity", "logistic", "tanh", "relu")}
_SEARCH = "estimator scoring refit cv pre_dispatch error_score return_train_score"
_HALVING = "factor resource max_resources min_resources aggressive_elimination"
_HISTOGRAMS = f"""{_STOPPING} learning_rate max_leaf_nodes max_depth min_samples_leaf l2_regularization max_features
    max_bins categorical_features monotonic_cst interaction_cst scoring class_weight quantile"""
_BOOSTING = f"{_TREE} {_STOPPING} learning_rate n_estimators subsample alpha"
_WORDS = """encoding decode_error lowercase stop_words token_pattern ngram_range max_df min_df max_features vocabulary
    binary dtype"""
_WORD_LIMITS: Limits = {
    "input": ("content",),
    "analyzer": ("word",),
    "preprocessor": (None,),
    "tokenizer": (None,),
    "strip_accents": (None, "ascii", "unicode"),
}
_IDF = "use_idf smooth_idf sublinear_tf"
_NORMS = {"norm": (None, "l1", "l2")}
_RESPONSES = {"response_method": ("auto", "predict_proba", "decision_function")}
_XGBOOST = """objective base_score booster callbacks colsample_bylevel colsample_bynode colsample_bytree device
    early_stopping_rounds enable_categorical eval_metric feature_types feature_weights gamma grow_policy importance_type
    interaction_constraints learning_rate max_bin max_cat_threshold max_cat_to_onehot max_delta_step max_depth
    max_leaves min_child_weight missing monotone_constraints multi_strategy n_estimators num_parallel_tree reg_alpha
    reg_lambda sampling_method scale_pos_weight subsample tree_method validate_parameters verbosity
    alpha lambda eta seed nthread min_split_loss num_class use_label_encoder disable_default_eval_metric
    sample_type normalize_type rate_drop one_drop skip_drop tweedie_variance_power huber_slope quantile_alpha
    lambdarank_pair_method lambdarank_num_pair_per_sample lambdarank_normalization lambdarank_unbiased ndcg_exp_gain"""
# LightGBM hands every parameter to its predictor, which acts on some, such as pred_early_stop.
_LIGHTGBM = """objective boosting class_weight importance_type learning_rate max_depth num_leaves num_iterations
    min_data_in_leaf min_sum_hessian_in_leaf min_gain_to_split lambda_l1 lambda_l2 bagging_fraction bagging_freq
    pos_bagging_fraction neg_bagging_fraction bagging_seed feature_fraction feature_fraction_bynode
    feature_fraction_seed
    bin_construct_sample_cnt data_sample_strategy tree_learner num_threads device_type seed deterministic force_col_wise
    force_row_wise extra_trees extra_seed early_stopping_round early_stopping_min_delta first_metric_only max_delta_step
    drop_rate max_drop skip_drop xgboost_dart_mode uniform_drop drop_seed top_rate other_rate min_data_per_group
    max_cat_threshold cat_l2 cat_smooth max_cat_to_onehot monotone_constraints monotone_constraints_method
    monotone_penalty feature_contri path_smooth interaction_constraints verbosity use_quantized_grad max_bin
    max_bin_by_feature min_data_in_bin data_random_seed enable_bundle use_missing zero_as_missing feature_pre_filter
    categorical_feature num_class is_unbalance scale_pos_weight sigmoid boost_from_average reg_sqrt alpha fair_c
    poisson_max_delta_step tweedie_variance_power lambdarank_truncation_level lambdarank_norm label_gain metric eval_at
    linear_tree linear_lambda"""

#: By their names: the parameters that may have any value, and the values that the others may have.
_FAMILIES: dict[str, tuple[str, Limits]] = {
    "Pipeline": ("steps transform_input memory", {}),
    "FrozenEstimator": ("estimator", {}),
    "GridSearchCV HalvingGridSearchCV": (f"{_SEARCH} {_HALVING} param_grid", {}),
    "RandomizedSearchCV HalvingRandomSearchCV": (f"{_SEARCH} {_HALVING} param_distributions n_iter n_candidates", {}),
    "ColumnTransformer": (
        """transformers remainder sparse_threshold transformer_weights verbose_feature_names_out
        force_int_remainder_cols""",
        {},
    ),
    "FeatureUnion": ("transformer_list transformer_weights verbose_feature_names_out", {}),
    "FunctionTransformer": (
        "func inverse_func validate accept_sparse check_inverse feature_names_out inv_kw_args",
        {"kw_args": (None, {})},
    ),
    "SimpleImputer": ("missing_values strategy fill_value add_indicator keep_empty_features", {}),
    "StandardScaler": ("with_mean with_std", {}),
    "MinMaxScaler": ("feature_range clip", {}),
    "MaxAbsScaler": ("clip", {}),
    "RobustScaler": ("with_centering with_scaling quantile_range unit_variance", {}),
    "Normalizer": ("", {"norm": ("l1", "l2", "max")}),
    "Binarizer": ("threshold", {}),
    "KBinsDiscretizer": (
        "n_bins strategy quantile_method dtype subsample",
        {"encode": ("ordinal", "onehot", "onehot-dense")},
    ),
    "PolynomialFeatures": ("degree interaction_only include_bias order", {}),
    "PowerTransformer": ("standardize", {"method": ("yeo-johnson", "box-cox")}),
    "PCA IncrementalPCA TruncatedSVD": (
        """n_components whiten svd_solver tol iterated_power n_oversamples power_iteration_normalizer batch_size
        algorithm n_iter""",
        {},
    ),
    "OneHotEncoder": (
        "categories drop sparse_output dtype min_frequency max_categories feature_name_combiner",
        {"handle_unknown": ("error", "ignore", "infrequent_if_exist", "warn")},
    ),
    "OrdinalEncoder": (
        "categories dtype unknown_value encoded_missing_value min_frequency max_categories",
        {"handle_unknown": ("error", "use_encoded_value")},
    ),
    "TargetEncoder": ("categories target_type smooth cv shuffle", {}),
    "CountVectorizer": (_WORDS, _WORD_LIMITS),
    "TfidfVectorizer": (f"{_WORDS} {_IDF}", {**_WORD_LIMITS, **_NORMS}),
    "TfidfTransformer": (_IDF, _NORMS),
    "VarianceThreshold": ("threshold", {}),
    "SelectKBest SelectPercentile SelectFdr SelectFpr SelectFwe GenericUnivariateSelect": (
        "score_func k percentile alpha mode param",
        {},
    ),
    "SelectFromModel": ("estimator threshold prefit norm_order max_features importance_getter", {}),
    "RFE RFECV": ("estimator n_features_to_select min_features_to_select step cv scoring importance_getter", {}),
    "LinearRegression": ("fit_intercept tol positive", {}),
    "Ridge RidgeCV RidgeClassifier RidgeClassifierCV": (
        """alpha alphas fit_intercept max_iter tol solver positive class_weight scoring cv gcv_mode store_cv_results
        alpha_per_target""",
        {},
    ),
    "Lasso LassoCV ElasticNet ElasticNetCV MultiTaskLasso MultiTaskLassoCV MultiTaskElasticNet MultiTaskElasticNetCV": (
        _LASSO,
        {},
    ),
    "Lars LarsCV LassoLars LassoLarsCV LassoLarsIC OrthogonalMatchingPursuit OrthogonalMatchingPursuitCV": (
        f"{_LASSO} n_nonzero_coefs fit_path jitter max_n_alphas criterion noise_variance",
        {},
    ),
    "BayesianRidge ARDRegression": (
        """max_iter tol alpha_1 alpha_2 lambda_1 lambda_2 alpha_init lambda_init compute_score threshold_lambda
        fit_intercept""",
        {},
    ),
    "HuberRegressor QuantileRegressor TheilSenRegressor": (
        "epsilon max_iter alpha fit_intercept tol quantile solver solver_options max_subpopulation n_subsamples",
        {},
    ),
    "PoissonRegressor GammaRegressor TweedieRegressor": (
        "power alpha fit_intercept solver max_iter tol",
        {"link": ("auto", "identity", "log")},
    ),
    "LogisticRegression LogisticRegressionCV": (
        f"{_LOGISTIC} C Cs l1_ratio l1_ratios cv scoring refit use_legacy_attributes",
        {"multi_class": ("deprecated", "multinomial")},
    ),
    "SGDRegressor PassiveAggressiveRegressor": (f"{_SGD} loss", {}),
    "SGDClassifier PassiveAggressiveClassifier Perceptron": (
        f"{_SGD} class_weight",
        {"loss": ("hinge", "squared_hinge", "perceptron", "log_loss", "modified_huber")},
    ),
    "LinearSVC LinearSVR": (f"{_LOGISTIC} C loss epsilon multi_class", {}),
    "LinearDiscriminantAnalysis": (
        "solver shrinkage priors n_components store_covariance tol covariance_estimator",
        {},
    ),
    "GaussianNB": ("priors var_smoothing", {}),
    "MultinomialNB ComplementNB BernoulliNB": ("alpha force_alpha fit_prior class_prior norm binarize", {}),
    "MLPClassifier": (_PERCEPTRON, _ACTIVATIONS),
    "MLPRegressor": (_PERCEPTRON, {**_ACTIVATIONS, "loss": ("squared_error", "poisson")}),
    "SVR NuSVR": (f"{_SVM} epsilon", _KERNELS),
    "SVC NuSVC": (
        f"{_SVM} class_weight probability",
        {**_KERNELS, "break_ties": (False,), "decision_function_shape": ("ovr",)},
    ),
    "KMeans MiniBatchKMeans": (
        """n_clusters init n_init max_iter tol copy_x algorithm batch_size compute_labels max_no_improvement init_size
        reassignment_ratio""",
        {},
    ),
    "DecisionTreeClassifier DecisionTreeRegressor ExtraTreeClassifier ExtraTreeRegressor": (_TREE, {}),
    "RandomForestClassifier RandomForestRegressor ExtraTreesClassifier ExtraTreesRegressor": (
        f"{_TREE} n_estimators bootstrap oob_score max_samples",
        {},
    ),
    "GradientBoostingClassifier": (_BOOSTING, {"loss": ("log_loss",), "init": (None, "zero")}),
    "GradientBoostingRegressor": (
        _BOOSTING,
        {"loss": ("squared_error", "absolute_error", "huber", "quantile"), "init": (None, "zero")},
    ),
    "HistGradientBoostingClassifier": (_HISTOGRAMS, {"loss": ("log_loss",)}),
    "HistGradientBoostingRegressor": (
        _HISTOGRAMS,
        {"loss": ("squared_error", "absolute_error", "quantile", "poisson", "gamma")},
    ),
    "CalibratedClassifierCV": ("estimator cv ensemble", {"method": ("sigmoid", "isotonic")}),
    "FixedThresholdClassifier": ("estimator threshold pos_label", _RESPONSES),
    "TunedThresholdClassifierCV": ("estimator scoring thresholds cv refit store_cv_results", _RESPONSES),
    "VotingClassifier": ("estimators weights flatten_transform", {"voting": ("soft", "hard")}),
    "VotingRegressor": ("estimators weights", {}),
    "StackingClassifier StackingRegressor": (
        "estimators final_estimator cv passthrough",
        {"stack_method": ("auto", "predict_proba", "decision_function", "predict")},
    ),
    "BaggingClassifier BaggingRegressor": (
        "estimator n_estimators max_samples max_features bootstrap bootstrap_features oob_score",
        {},
    ),
    "AdaBoostClassifier": ("estimator n_estimators learning_rate", {"algorithm": ("deprecated", "SAMME")}),
    "OneVsRestClassifier MultiOutputRegressor MultiOutputClassifier": ("estimator", {}),
    "XGBClassifier XGBRegressor XGBRanker XGBRFClassifier XGBRFRegressor": (_XGBOOST, {}),
    "LGBMClassifier LGBMRegressor LGBMRanker": (_LIGHTGBM, {}),
    "Booster": ("", {}),
}
CLASSES = {name: family for names, family in _FAMILIES.items() for name in names.split()}
_OBJECTIVES = {
    "xgboost": """reg:squarederror reg:squaredlogerror reg:logistic reg:pseudohubererror reg:absoluteerror
        reg:quantileerror reg:gamma reg:tweedie count:poisson survival:cox survival:aft binary:logistic binary:logitraw
        binary:hinge multi:softmax multi:softprob rank:ndcg rank:map rank:pairwise""",
    "lightgbm": """regression regression_l1 huber fair quantile mape poisson gamma tweedie binary multiclass
        multiclassova cross_entropy cross_entropy_lambda lambdarank rank_xendcg""",
}
_LIGHTGBM_HEADER = """tree version num_class num_tree_per_iteration label_index max_feature_idx objective average_output
    feature_names monotone_constraints feature_infos tree_sizes"""
_METHODS = ("predict", "predict_proba", "decision_function", "transform")


def unknown(what: str) -> NotApplicable:
    return NotApplicable(f"no exact conversion is known for {what}")


def check(step: Step) -> None:
    """This step alone. Whoever converts the steps within it checks those."""
    kind = parts.kind_of(step)
    if kind not in CLASSES:
        raise unknown(kind or f"{type(step).__name__}, a class from outside the libraries")
    if replaced := [name for name in _METHODS if name in vars(step)]:
        raise unknown(f"{kind}, whose {replaced[0]} has been replaced")
    free, limits = CLASSES[kind]
    names = _with_aliases(f"{free} {_ANYWHERE}".split(), step)
    for name, value in _parameters(step).items():
        if name in limits and value not in limits[name]:
            raise unknown(f"{kind} with {name}={value!r:.60}")
        if name not in limits and name not in names:
            raise unknown(f"{kind} with the parameter {name}")
    if booster := parts.booster_of(step):
        _check_booster(booster, step)


def steps_of(model: Step) -> list[Step]:
    """As `parts.steps_of`, with each of them checked, and all that stands around them."""
    if model is not None and not isinstance(model, str):
        check(model)
    contents = parts.contents_of(model)
    if contents is None:
        return [model]
    return [step for inner in contents for step in steps_of(inner)]


def _parameters(step: Step) -> dict[str, object]:
    if parts.kind_of(step) == "FrozenEstimator" or not hasattr(step, "get_params"):
        return {}
    return dict(step.get_params(deep=False))


def _with_aliases(names: list[str], step: Step) -> set[str]:
    if parts.library_of(step) != "lightgbm":
        return set(names)
    from lightgbm.basic import _ConfigAliases

    return {*names, *_ConfigAliases.get(*names)}


def _check_booster(booster: Step, step: Step) -> None:
    library = parts.library_of(booster)
    objective = boosters.objective_of(booster)
    if callable(getattr(step, "objective", None)) or objective not in _OBJECTIVES[library].split():
        raise unknown(f"{parts.kind_of(step)} with objective={getattr(step, 'objective', None) or objective!r:.60}")
    if boosters.is_linear(booster):
        raise unknown("XGBoost with booster='gblinear'")
    if library == "lightgbm":
        if odd := boosters.header_of(booster).keys() - set(_LIGHTGBM_HEADER.split()):
            raise unknown(f"a LightGBM model with the field {min(odd)}")
        if "\nis_linear=1" in booster.model_to_string():
            raise unknown("LightGBM with linear_tree=True")
